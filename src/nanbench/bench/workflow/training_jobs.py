"""The jobs that train a suite's runs, and those that make their targets."""

from nanbench.bench.config.run_spec import RunSpec, digest
from nanbench.bench.config.suites import Group, Resources
from nanbench.bench.records import file_name
from nanbench.bench.workflow.jobs import SNAKEMAKE_SYNTAX, Job, recipe_arguments
from nanbench.bench.workflow.preparing import Preparation

_LONGEST_NAME = 240  # bytes, of a folder


class TrainingJobs:
    """Each table maps a rule's wildcard to its job, or to what that job trains and reads."""

    def __init__(self, corpora: Preparation, out: str) -> None:
        self._corpora = corpora
        self._out = out
        self.train: dict[str, Job] = {}
        self.targets: dict[str, Job] = {}
        self.specs: dict[str, RunSpec] = {}
        self.data: dict[str, str] = {}  # the folder under out/data that each job of either rule reads
        self.filmed: set[str] = set()  # the corpora whose video this call needs
        self._pretrainers: dict[tuple[str, str], str] = {}  # the job that runs each pre-training

    def record_of(self, name: str) -> str:
        return f"{self._out}/cells/{name}/record.json"

    def inputs(self) -> dict[str, list[str]]:
        """Gives what each record, and each file of targets, is made from."""
        records = {self.record_of(name): job.inputs for name, job in self.train.items()}
        return records | {f"{self._out}/targets/{name}/targets.pt": job.inputs for name, job in self.targets.items()}

    def add_family(self, group: Group, spec: RunSpec, forks: list[RunSpec], resources: Resources) -> list[str]:
        """Adds a run and its forks, and returns the paths of their records."""
        name = self._add_run(group.corpus, spec, resources, alone=group.alone)
        names = [name, *(self._add_run(group.corpus, fork, resources, parent=name) for fork in forks)]
        return list(map(self.record_of, names))

    def _data_for(self, corpus: str, spec: RunSpec) -> str:
        return self._corpora.data_for(corpus, reads_video=spec.reads_video, video_is_wanted=corpus in self.filmed)

    def _add_run(
        self, corpus: str, spec: RunSpec, resources: Resources, *, alone: bool = False, parent: str = ""
    ) -> str:
        data = self._data_for(corpus, spec)
        inputs = [f"{self._out}/data/{data}/summary.json"]
        arguments = [*recipe_arguments(spec, f"{self._out}/data/{data}"), "--precision", spec.precision]
        arguments += ["--seed", str(spec.seed), "--stress", repr(spec.stress)]
        if spec.targets_key:
            targets = self._add_targets(corpus, spec, resources)
            inputs.append(f"{targets}/targets.pt")
            arguments += ["--targets", targets]
        processes = max(spec.config.world_size, resources.gpus)
        if processes > 1:
            arguments += ["--processes", str(processes)]
        # A fork's own key waits for the parent's end, and a cluster's job must know the folder before that.
        name = _folder_name(corpus, spec, f"fork-{digest([spec.key, parent])}" if parent else spec.key)
        if parent:
            inputs.append(self.record_of(parent))
            arguments += ["--from", f"{self._out}/cells/{parent}"]
        elif spec.pretraining_key:
            first = self._pretrainers.setdefault((corpus, spec.pretraining_key), name)
            if first != name:
                inputs.append(self.record_of(first))
                arguments += ["--pretrained", f"{self._out}/cells/{first}"]
        self.specs[name] = spec
        self.data[name] = data
        self.train.setdefault(name, Job(inputs, arguments, resources, processes, alone))
        return name

    def _add_targets(self, corpus: str, spec: RunSpec, resources: Resources) -> str:
        data = self._data_for(corpus, spec)
        name = f"{data}/{spec.targets_key}"
        if name not in self.targets:
            inputs = [f"{self._out}/data/{data}/summary.json"]
            arguments = recipe_arguments(spec, f"{self._out}/data/{data}")
            gpus = 0
            if spec.teacher:
                teacher = self._add_run(corpus, spec.teacher, resources)
                inputs.append(self.record_of(teacher))
                arguments += ["--teacher", f"{self._out}/cells/{teacher}"]
                gpus = min(resources.gpus, 1)  # only a teacher's passes need one
            self.targets[name] = Job(inputs, arguments, resources.model_copy(update={"gpus": gpus}))
            self.data[name] = data
        return f"{self._out}/targets/{name}"


def _folder_name(corpus: str, spec: RunSpec, key: str) -> str:
    name = f"{corpus}/{spec.name}-{key}"
    parts = name.split("/")
    if SNAKEMAKE_SYNTAX.search(name) or {"", ".", ".."} & {*parts} or len(parts[-1].encode()) > _LONGEST_NAME:
        return f"{corpus}/{file_name(spec.recipe)}/{file_name(spec.name.partition('/')[2])[-60:]}-{key}"
    return name
