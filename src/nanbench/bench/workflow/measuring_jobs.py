"""The jobs behind the throughput table: they time a recipe, and count its memory."""

from pathlib import Path

from nanbench.bench.analysis.memory import MEMORY_FILE
from nanbench.bench.analysis.speed import SPEED_FILE, speed_name
from nanbench.bench.config.recipes import find_recipe
from nanbench.bench.config.run_spec import RunSpec, digest
from nanbench.bench.config.suites import Resources, Suite, Timed
from nanbench.bench.records import file_name
from nanbench.bench.workflow.jobs import Job, setting_arguments
from nanbench.bench.workflow.quoting import Quotes


class MeasuringJobs:
    """Each table maps a rule's wildcard to its job."""

    def __init__(self, suite: Suite, path: Path, quotes: Quotes, out: str) -> None:
        self._suite = suite
        self._path = path
        self._quotes = quotes
        self._out = out
        self.speed: dict[str, Job] = {}
        self.memory: dict[str, Job] = {}
        self.timed: dict[str, tuple[float, list[RunSpec]]] = {}  # of the speed jobs, with the seconds of each

    def add(self, timed: Timed, recipe: str) -> list[str]:
        """Returns the files that hold this recipe's speed and memory, whether published or to be made."""
        return [*self._add_speed(timed, recipe), *self._add_memory(recipe)]

    def speed_of(self, name: str) -> str:
        return f"{self._out}/speed/{name}/{SPEED_FILE}"

    def _memory_of(self, name: str) -> str:
        return f"{self._out}/memory/{name}/{MEMORY_FILE}"

    def files(self) -> list[str]:
        return [*map(self.speed_of, self.speed), *map(self._memory_of, self.memory)]

    def _add_speed(self, timed: Timed, recipe: str) -> list[str]:
        specs = timed.specs(recipe, self._suite.size, self._path)
        baseline = specs[0]
        name = speed_name(recipe, baseline.size, baseline.precision)
        quoted = self._quotes.speeds(name)
        if quoted:
            return quoted
        codes = [spec.code for spec in specs if spec.code]  # a timing is short, so an edit simply runs it again
        name += f"-{digest([timed.variants, timed.precisions, baseline.settings_key, *codes])}"
        self.timed[name] = timed.seconds, specs
        arguments = [recipe, *setting_arguments(baseline), "--seconds", repr(timed.seconds)]
        arguments += ["--variants", *timed.variants, "--precisions", *timed.precisions]
        resources = self._suite.resources
        self.speed[name] = Job([], arguments, resources.model_copy(update={"gpus": min(resources.gpus, 1)}), alone=True)
        return [self.speed_of(name)]

    def _add_memory(self, recipe: str) -> list[str]:
        name = file_name(f"{recipe}-paper")
        quoted = self._quotes.memory(name)
        if quoted:
            return quoted
        if "paper" not in find_recipe(recipe)[1].sizes:
            return []
        self.memory[name] = Job([], [recipe], Resources(memory_gb=12))
        return [self._memory_of(name)]
