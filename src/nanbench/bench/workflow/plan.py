"""The plan behind the Snakefile: every job's files and arguments, checked before any job starts."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

from nanbench.bench.analysis.grouping import Arm
from nanbench.bench.analysis.sweeps import DECIDING
from nanbench.bench.config.cell import Cell
from nanbench.bench.config.protocol import BASELINES
from nanbench.bench.config.recipes import recipe_files
from nanbench.bench.config.settings import validated
from nanbench.bench.config.suites import Group, find_suite
from nanbench.bench.workflow.jobs import SNAKEMAKE_SYNTAX
from nanbench.bench.workflow.ladder import Ladder
from nanbench.bench.workflow.measuring_jobs import MeasuringJobs
from nanbench.bench.workflow.options import Options
from nanbench.bench.workflow.preparing import Preparation
from nanbench.bench.workflow.quoting import Quotes
from nanbench.bench.workflow.training_jobs import TrainingJobs
from nanbench.errors import InputError, require_known

_MAIN_TABLES = ("nan_incidence", "throughput", "wer")
REPORT_FILES = ["summary.txt", *(f"{table}.{ending}" for table in _MAIN_TABLES for ending in ("md", "csv", "tex"))]


class Plan:
    """A plan turns a suite into jobs, and says which of their files each report needs.

    It is made anew whenever Snakemake reads the Snakefile. A report's scope is the whole suite or one recipe of it.
    """

    def __init__(self, config: Mapping[str, Any], goals: Collection[str] = ()) -> None:
        self.options = validated(Options, {key: str(value) for key, value in config.items()}, "--config")
        self.out = _output_folder(self.options.out)
        self._path, self._suite = find_suite(self.options.suite)
        self.suite = self._path.stem
        self.asks_for_gpus = bool(self._suite.resources.gpus)
        self.recipes = [name for name in recipe_files() if name.isidentifier()]
        self._wanted_recipes = [name for name in goals if name in self.recipes]
        self._quotes = Quotes(self.options.published, reuses_runs=self._suite.reuse_published)
        self.corpora = Preparation(self._suite, self._path, self.options, self.out)
        self.training = TrainingJobs(self.corpora, self.out)
        self.measuring = MeasuringJobs(self._suite, self._path, self._quotes, self.out)
        self.report: dict[str, dict[str, None]] = defaultdict(dict)  # by scope, the files that it is made from
        self._ladders: dict[str, dict[tuple[str, str], Ladder]] = defaultdict(dict)  # which add to those
        self._add_cells()
        for timed in self._suite.timed:
            for recipe in timed.recipes:
                self._add_to_reports(recipe, self.measuring.add(timed, recipe), is_extra=True)

    def _scopes(self, recipe: str) -> tuple[str, str]:
        return self.suite, f"{self.suite}-{recipe}"

    def _add_to_reports(self, recipe: str, paths: list[str], *, is_extra: bool = False) -> None:
        """With a remedy on trial, the rest of the suite is reported as far as it is done."""
        if is_extra and self.options.remedy:
            paths = [path for path in paths if Path(path).exists()]
        for scope in self._scopes(recipe):
            self.report[scope] |= dict.fromkeys(paths)

    def _add_cells(self) -> None:
        remedy = self.options.remedy
        trials = self._suite.trials_of(remedy, self._path) if remedy else []
        groups = [
            each for each in (*self._suite.groups, *trials) if not each.optional or self.corpora.is_on_disk(each.corpus)
        ]
        climbed = {(group.corpus, recipe) for group in groups if group.stress == "hard" for recipe in group.recipes}
        families = self._families(groups, trials)
        for group, cell, _, quoted in families:
            is_wanted = cell.recipe in (self._wanted_recipes or [cell.recipe]) and (group in trials or not remedy)
            if is_wanted and not quoted and cell.reads_video:
                self.training.filmed.add(group.corpus)
        for group, cell, forks, quoted in families:
            is_extra = group not in trials
            paths = quoted or self.training.add_family(group, cell, forks, self._suite.resources_of(group))
            if group.stress == "hard" or (group.is_sweep and (group.corpus, cell.recipe) in climbed):
                is_left_out = is_extra and remedy and not group.is_sweep and not all(map(_exists, paths))
                self._add_to_ladder(group, cell, [] if is_left_out else paths)
                paths = []
            self._add_to_reports(cell.recipe, paths, is_extra=is_extra)

    def _families(self, groups: list[Group], trials: list[Group]) -> list[tuple[Group, Cell, list[Cell], list[str]]]:
        """Gives each cell with its forks, and with the published records that stand in for them all."""
        families = []
        computations: set[tuple[str, str]] = set()
        for group, cell in self._suite.model_copy(update={"groups": groups}).cells(self._path):
            forks = group.forks_of(cell, self._path)
            if cell.variant in BASELINES and not forks and group not in trials:
                if (group.corpus, cell.computation) in computations:
                    continue  # the first one's record will stand for its twin
                computations.add((group.corpus, cell.computation))
            families.append((group, cell, forks, self._quotes.family(group.corpus, cell, forks)))
        return families

    def _add_to_ladder(self, group: Group, cell: Cell, paths: list[str]) -> None:
        ladder = Ladder()
        for scope in self._scopes(cell.recipe):
            ladder = self._ladders[scope].setdefault((group.corpus, cell.recipe), ladder)
        if not group.is_sweep:
            ladder.rungs[cell.stress].hard += paths
        elif cell.stress == 1:
            ladder.nominal += paths
        elif Arm(cell.variant, cell.precision) == DECIDING:
            ladder.rungs[cell.stress].deciding += paths
        else:
            ladder.rungs[cell.stress].others += paths

    def awaited(self, scope: str) -> list[str]:
        """Names the jobs whose ends decide what else the report needs."""
        paths = (path for ladder in self._ladders[scope].values() for path in ladder.needs().awaited)
        return [path.removeprefix(f"{self.out}/cells/").removesuffix("/record.json") for path in paths]

    def decided(self, scope: str, await_end: Callable[[str], object]) -> list[str]:
        """`await_end` raises until that job has ended, which is how Snakemake learns to ask again."""
        for name in self.awaited(scope):
            await_end(name)
        return self._climbed(scope)

    def _climbed(self, scope: str) -> list[str]:
        return list(dict.fromkeys(path for each in self._ladders[scope].values() for path in each.needs().runs))

    @cached_property
    def _inputs(self) -> dict[str, list[str]]:
        return self.training.inputs()

    def made_from(self, scope: str) -> list[str]:
        """Gives what the report's runs are made from, unless it was deleted after its use."""
        found: set[str] = set()
        waiting = [*self.report[scope], *self._climbed(scope)]
        while waiting:
            path = waiting.pop()
            for each in self._inputs.get(path, []):
                if each not in found and (_exists(each) or not _exists(path)):
                    found.add(each)
                    waiting.append(each)
        return sorted(found)

    @property
    def wanted_scopes(self) -> list[str]:
        return [f"{self.suite}-{name}" for name in self._wanted_recipes] or [self.suite]

    def wanted_files(self) -> set[str]:
        """Gives the most that the reports which were asked for may be made from."""
        scopes = self.wanted_scopes
        paths = {path for scope in scopes for path in self.report[scope]}
        return paths | {path for scope in scopes for each in self._ladders[scope].values() for path in each.at_most()}

    def left_to_do(self) -> tuple[dict[str, Cell], dict[str, tuple[float, list[Cell]]]]:
        """Gives the most training and timing that the goals may still need."""
        left: set[str] = set()
        waiting = list(self.wanted_files())
        while waiting:
            path = waiting.pop()
            if path not in left and not _exists(path):
                left.add(path)
                waiting += self._inputs.get(path, [])
        cells = {name: cell for name, cell in self.training.cells.items() if self.training.record_of(name) in left}
        timed = {name: each for name, each in self.measuring.timed.items() if self.measuring.speed_of(name) in left}
        return cells, timed

    def finished_records(self) -> list[str]:
        """Gives what the suite's jobs have measured here."""
        return list(filter(_exists, [*map(self.training.record_of, self.training.train), *self.measuring.files()]))

    def report_files(self, recipe: str | None = None) -> list[str]:
        """Names the files of the suite's report, or of one recipe's."""
        scope = f"{self.suite}-{recipe}" if recipe else self.suite
        return [f"{self.out}/report/{scope}/{name}" for name in REPORT_FILES]

    def require_goals(self, goals: Iterable[str]) -> None:
        """Of a misspelt recipe, Snakemake alone would say that no rule makes such a file."""
        for name in goals:
            if name in self.recipes and f"{self.suite}-{name}" not in self.report:
                raise InputError(f"The suite {self.suite} has no cell of {name}. Choose one with --config suite=NAME.")
            if not re.search(r"[/.]", name):
                require_known("recipe", name, [*self.recipes, "all", "publish"])


def _exists(path: str) -> bool:
    return Path(path).exists()


def _output_folder(given: str) -> str:
    if not given or SNAKEMAKE_SYNTAX.search(given):
        raise InputError(f"--config out={given}: Snakemake needs a path, and one without {{ }} or <name>.")
    folder = Path(given).expanduser()
    # The jobs would take a leading dash for a flag.
    return str(folder.absolute() if str(folder).startswith("-") else folder)
