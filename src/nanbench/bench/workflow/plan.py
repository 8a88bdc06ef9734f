"""The plan behind the Snakefile: every job's files and arguments, checked before any job starts."""

import re
import shlex
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any, cast

from nanbench.bench.analysis.memory import MEMORY_FILE
from nanbench.bench.analysis.speed import SPEED_FILE, speed_name
from nanbench.bench.analysis.sweeps import FAILING
from nanbench.bench.config.cell import Cell, digest
from nanbench.bench.config.forking import fork_at, is_worth_forking
from nanbench.bench.config.protocol import BASELINES
from nanbench.bench.config.recipes import find_recipe, recipe_files
from nanbench.bench.config.settings import validated
from nanbench.bench.config.suites import Group, Resources, Timed, find_suite
from nanbench.bench.home import HOME
from nanbench.bench.records import Record, file_name, published_records
from nanbench.bench.workflow.decisions import Ladder, Ramp
from nanbench.bench.workflow.jobs import Job, recipe_arguments, setting_arguments
from nanbench.bench.workflow.options import Options
from nanbench.bench.workflow.sources import source_jobs, source_path
from nanbench.errors import InputError, require_known
from nanbench.files import read_text

_SNAKEMAKE_SYNTAX = re.compile(r"[{}\x00-\x1f]|<\w+>")  # wildcards and path variables
_RESULTS = HOME / "results"
_LONGEST_NAME = 240  # bytes, of a folder
_MAIN_TABLES = ("nan_incidence", "throughput", "wer")
REPORT_FILES = ["summary.txt", *(f"{table}.{ending}" for table in _MAIN_TABLES for ending in ("md", "csv", "tex"))]
Published = dict[tuple[str, str], list[Path]]  # by corpus and key


class Plan:
    """Each table maps a rule's wildcard to its job."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        options = validated(Options, {key: str(value) for key, value in config.items()}, "--config")
        if not options.out or _SNAKEMAKE_SYNTAX.search(options.out):
            raise InputError(f"--config out={options.out}: Snakemake needs a path, and one without {{ }} or <name>.")
        self.options, self.out = options, str(Path(options.out).expanduser())
        if self.out.startswith("-"):  # the jobs would take it for a flag
            self.out = str(Path(self.out).absolute())
        self._path, self._suite = find_suite(options.suite)
        self.suite = self._path.stem
        self.recipes = [name for name in recipe_files() if name.isidentifier()]
        self.download: dict[str, Job] = {}
        self.prepare: dict[str, Job] = {}
        self.targets: dict[str, Job] = {}
        self.train: dict[str, Job] = {}
        self.speed: dict[str, Job] = {}
        self.memory: dict[str, Job] = {}
        self.cells: dict[str, Cell] = {}  # of the training jobs
        self._timed: dict[str, tuple[float, list[Cell]]] = {}  # of the speed jobs, with the seconds of each
        self._pretrainers: dict[tuple[str, str], str] = {}  # the job that runs each pre-training
        self._records: dict[str, dict[str, None]] = defaultdict(dict)  # of each report
        self._decisions: dict[str, dict[object, Ramp | Ladder]] = defaultdict(dict)  # which add to them
        self._add_cells()
        for timed in self._suite.timed:
            for recipe in timed.recipes:
                self._add_to_reports(
                    recipe, [*self._add_speed(timed, recipe), *self._add_memory(recipe)], is_extra=True
                )
        self.report = {scope: Job(list(paths)) for scope, paths in self._records.items()}

    def _scopes(self, recipe: str) -> tuple[str, str]:
        return self.suite, f"{self.suite}-{recipe}"

    def _add_to_reports(self, recipe: str, paths: list[str], *, is_extra: bool = False) -> None:
        """With a remedy on trial, the rest of the suite is reported as far as it is done."""
        if is_extra and self.options.remedy:
            paths = [path for path in paths if Path(path).exists()]
        for scope in self._scopes(recipe):
            self._records[scope] |= dict.fromkeys(paths)

    def _decision[T: (Ramp, Ladder)](self, recipe: str, name: object, new: T) -> T:
        for scope in self._scopes(recipe):
            new = cast(T, self._decisions[scope].setdefault(name, new))
        return new

    def _add_cells(self) -> None:
        suite, remedy = self._suite, self.options.remedy
        trials = suite.trials_of(remedy, self._path) if remedy else []
        groups = [group for group in (*suite.groups, *trials) if not group.optional or self._is_on_disk(group.corpus)]
        climbed = {(group.corpus, recipe) for group in groups if group.stress == "hard" for recipe in group.recipes}
        published, computations = self._published(), set[tuple[str, str]]()
        for group, cell in suite.model_copy(update={"groups": groups}).cells(self._path):
            forks, is_extra = group.forks_of(cell, self._path), group not in trials
            if cell.variant in BASELINES and not forks and is_extra:  # the first one's record will stand for its twin
                if (group.corpus, cell.computation) in computations:
                    continue
                computations.add((group.corpus, cell.computation))
            done = _published_family(published, group.corpus, cell, forks) or self._add_family(group, cell, forks)
            if group.stress == "hard" or (group.is_sweep and (group.corpus, cell.recipe) in climbed):
                rung = self._decision(cell.recipe, (group.corpus, cell.recipe), Ladder()).rungs[cell.stress]
                if group.is_sweep:
                    (rung.reported if (cell.variant, cell.precision) == FAILING else rung.remedies).extend(done)
                elif not (is_extra and remedy) or all(Path(path).exists() for path in done):
                    rung.hard.extend(done)
                done = []
            self._add_to_reports(cell.recipe, done, is_extra=is_extra)

    def _add_family(self, group: Group, cell: Cell, forks: list[Cell]) -> list[str]:
        resources = self._suite.resources_of(group)
        name = self._add_cell(group.corpus, cell, resources, alone=group.alone)
        record = self._record_of(name)
        later = [self._record_of(self._add_cell(group.corpus, fork, resources, parent=name)) for fork in forks]
        if not (cell.config.ramp and forks):
            return [record, *later]
        self._decision(cell.recipe, record, Ramp(record)).forks.extend(later)
        return [record]

    def awaited(self, scope: str) -> list[str]:
        """The jobs whose ends decide what else the report needs."""
        paths = (path for decision in self._decisions[scope].values() for path in decision.needs().awaited)
        return [path.removeprefix(f"{self.out}/cells/").removesuffix("/record.json") for path in paths]

    def decided(self, scope: str, await_end: Callable[[str], object]) -> list[str]:
        """`await_end` raises until that job has ended, which is how Snakemake learns to ask again."""
        for name in self.awaited(scope):
            await_end(name)
        return list(dict.fromkeys(path for each in self._decisions[scope].values() for path in each.needs().runs))

    @cached_property
    def _inputs(self) -> dict[str, list[str]]:
        """Of each record, and of each file of targets."""
        records = {self._record_of(name): job.inputs for name, job in self.train.items()}
        return records | {f"{self.out}/targets/{name}/targets.pt": job.inputs for name, job in self.targets.items()}

    def made_from(self, scope: str) -> list[str]:
        """What the report's runs are made from, unless it was deleted after its use."""
        decided = (path for each in self._decisions[scope].values() for paths in each.needs() for path in paths)
        found, waiting = set[str](), [*self.report[scope].inputs, *decided]
        while waiting:
            path = waiting.pop()
            for each in self._inputs.get(path, []):
                if each not in found and (Path(each).exists() or not Path(path).exists()):
                    found.add(each)
                    waiting.append(each)
        return sorted(found)

    def left_to_do(self, goals: Iterable[str]) -> tuple[dict[str, Cell], dict[str, tuple[float, list[Cell]]]]:
        """The most training and timing that these goals may still need."""
        scopes = [f"{self.suite}-{name}" for name in goals if name in self.recipes] or [self.suite]
        paths = {path for scope in scopes for path in self.report[scope].inputs}
        paths |= {path for scope in scopes for each in self._decisions[scope].values() for path in each.at_most()}
        left, waiting = set[str](), list(paths)
        while waiting:
            if (path := waiting.pop()) not in left and not Path(path).exists():
                left.add(path)
                waiting += self._inputs.get(path, [])
        timed = {name: each for name, each in self._timed.items() if f"{self.out}/speed/{name}/{SPEED_FILE}" in left}
        return {name: cell for name, cell in self.cells.items() if self._record_of(name) in left}, timed

    def _record_of(self, name: str) -> str:
        return f"{self.out}/cells/{name}/record.json"

    def finished_records(self) -> list[str]:
        """What the suite's jobs have measured here."""
        paths = [*map(self._record_of, self.train), *(f"{self.out}/speed/{name}/{SPEED_FILE}" for name in self.speed)]
        paths += [f"{self.out}/memory/{name}/{MEMORY_FILE}" for name in self.memory]
        return [path for path in paths if Path(path).exists()]

    def report_files(self, recipe: str | None = None) -> list[str]:
        """The files of the suite's report, or of one recipe's."""
        return [f"{self._report_folder(recipe)}/{name}" for name in REPORT_FILES]

    def require_goals(self, goals: Iterable[str]) -> None:
        """Of a misspelt recipe, Snakemake alone would say that no rule makes such a file."""
        for name in goals:
            if name in self.recipes and f"{self.suite}-{name}" not in self.report:
                raise InputError(f"The suite {self.suite} has no cell of {name}. Choose one with --config suite=NAME.")
            if not re.search(r"[/.]", name):
                require_known("recipe", name, [*self.recipes, "all", "publish"])

    def closing_words(self, goals: Collection[str]) -> str:
        folders = [self._report_folder(name) for name in goals if name in self.recipes] or [self._report_folder(None)]
        summaries = [Path(folder, "summary.txt") for folder in folders]
        words = "".join(
            f"\n{read_text(path)}\nOpen {path.parent}/report.html. The tables are beside it.\n"
            for path in summaries
            if path.exists()
        )
        if words and "publish" not in goals and self._suite.resources.gpus:
            given = self.options.model_dump(exclude_unset=True, exclude={"stale"})
            config = shlex.join(f"{key}={value}" for key, value in given.items())
            words += f"To publish these runs from a checkout: envs/run snakemake publish --config {config}\n"
        return words

    @cached_property
    def _published_on(self) -> str | None:
        """A pattern for the hardware whose published results may stand in for jobs."""
        if (wanted := self.options.published).lower() in ("none", "false"):
            return None
        known = [path.name for path in _RESULTS.glob("records/*")]
        require_known("hardware", wanted, ["any", "none", *known], "published")
        return "*" if wanted == "any" else wanted

    def _published(self) -> Published:
        is_reused = self._published_on and self._suite.reuse_published
        return published_records(_RESULTS / "records", self._published_on or "") if is_reused else {}

    def _add_speed(self, timed: Timed, recipe: str) -> list[str]:
        baseline = (cells := timed.cells(recipe, self._suite.size, self._path))[0]
        name = speed_name(recipe, baseline.size, baseline.precision)
        is_reused = self._published_on and self._suite.reuse_published
        if is_reused and (done := sorted(_RESULTS.glob(f"speed/{self._published_on}/{name}/{SPEED_FILE}"))):
            return list(map(str, done))
        codes = [cell.code for cell in cells if cell.code]  # a timing is short, so an edit simply runs it again
        name += f"-{digest([timed.variants, timed.precisions, baseline.settings_key, *codes])}"
        self._timed[name] = timed.seconds, cells
        arguments = [recipe, *setting_arguments(baseline), "--seconds", repr(timed.seconds)]
        arguments += ["--variants", *timed.variants, "--precisions", *timed.precisions]
        resources = self._suite.resources
        self.speed[name] = Job([], arguments, resources.model_copy(update={"gpus": min(resources.gpus, 1)}), alone=True)
        return [f"{self.out}/speed/{name}/{SPEED_FILE}"]

    def _add_memory(self, recipe: str) -> list[str]:
        """A count holds on any machine, so every suite takes the published one."""
        name = file_name(f"{recipe}-paper")
        if self._published_on and (done := _RESULTS / "memory" / name / MEMORY_FILE).exists():
            return [str(done)]
        if "paper" not in find_recipe(recipe)[1].sizes:
            return []
        self.memory[name] = Job([], [recipe], Resources(memory_gb=12))
        return [f"{self.out}/memory/{name}/{MEMORY_FILE}"]

    def _report_folder(self, recipe: str | None) -> str:
        return f"{self.out}/report/{self.suite}{f'-{recipe}' if recipe else ''}"

    def _is_on_disk(self, corpus: str) -> bool:
        return (path := source_path(self._suite.corpus(corpus, self._path), self.options)) is None or path.exists()

    def _add_corpus(self, name: str) -> str:
        if name not in self.prepare:
            corpus = self._suite.corpus(name, self._path)
            source, downloads = source_jobs(name, corpus, self.options, self.out)
            self.download |= downloads
            self.prepare[name] = Job(
                source.inputs, [corpus.kind, *source.arguments, "--name", name], self._suite.resources
            )
        return f"{self.out}/data/{name}"

    def _add_cell(self, corpus: str, cell: Cell, resources: Resources, *, alone: bool = False, parent: str = "") -> str:
        data = self._add_corpus(corpus)
        inputs = [f"{data}/summary.json"]
        arguments = [*recipe_arguments(cell, data), "--precision", cell.precision]
        arguments += ["--seed", str(cell.seed), "--stress", repr(cell.stress)]
        if cell.targets_key:
            targets = self._add_targets(corpus, cell, resources)
            inputs.append(f"{targets}/targets.pt")
            arguments += ["--targets", targets]
        if (processes := max(cell.config.world_size, resources.gpus)) > 1:
            arguments += ["--processes", str(processes)]
        key = cell.key
        if parent:  # its own key waits for the parent's end, and a cluster's job must know the folder before that
            key = f"fork-{digest([cell.key, parent])}"
            inputs.append(self._record_of(parent))
            arguments += ["--from", f"{self.out}/cells/{parent}"]
        name = f"{corpus}/{cell.name}-{key}"
        parts = name.split("/")
        if _SNAKEMAKE_SYNTAX.search(name) or {"", ".", ".."} & {*parts} or len(parts[-1].encode()) > _LONGEST_NAME:
            name = f"{corpus}/{file_name(cell.recipe)}/{file_name(cell.name.partition('/')[2])[-60:]}-{key}"
        if (
            not parent
            and (shared := cell.pretraining_key)
            and (first := self._pretrainers.setdefault((corpus, shared), name)) != name
        ):
            inputs.append(self._record_of(first))
            arguments += ["--pretrained", f"{self.out}/cells/{first}"]
        self.cells[name] = cell
        self.train.setdefault(name, Job(inputs, arguments, resources, processes, alone))
        return name

    def _add_targets(self, corpus: str, cell: Cell, resources: Resources) -> str:
        name = f"{corpus}/{cell.targets_key}"
        if name not in self.targets:
            data = self._add_corpus(corpus)
            inputs, arguments = [f"{data}/summary.json"], recipe_arguments(cell, data)
            if teacher := cell.teacher:
                folder = f"{self.out}/cells/{self._add_cell(corpus, teacher, resources)}"
                inputs, arguments = [*inputs, f"{folder}/record.json"], [*arguments, "--teacher", folder]
            gpus = min(resources.gpus, 1) if cell.teacher else 0  # only a teacher's passes need one
            self.targets[name] = Job(inputs, arguments, resources.model_copy(update={"gpus": gpus}))
        return f"{self.out}/targets/{name}"


def _published_family(published: Published, corpus: str, cell: Cell, forks: list[Cell]) -> list[str]:
    """Nothing unless its forks are there too: no checkpoint is published, so they need the parent run here."""
    paths = list(published.get((corpus, cell.key), []))
    if cell.code:
        paths = [path for path in paths if Record.read(path).code == cell.code]
    for parent in filter(is_worth_forking, map(Record.read, list(paths))) if forks else ():
        found = [published.get((corpus, fork_at(fork, parent).key), []) for fork in forks]
        if not all(found):
            return []
        paths += chain(*found)
    return list(map(str, paths))
