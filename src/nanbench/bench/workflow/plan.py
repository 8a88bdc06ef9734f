"""The plan behind the Snakefile: every job's files and arguments, checked before any job starts."""

import re
from collections.abc import Collection, Iterable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

from nanbench.bench.config.recipes import recipe_files
from nanbench.bench.config.run_spec import RunSpec
from nanbench.bench.config.settings import validated
from nanbench.bench.config.suites import Group, find_suite
from nanbench.bench.workflow.families import Family, families_of
from nanbench.bench.workflow.jobs import SNAKEMAKE_SYNTAX
from nanbench.bench.workflow.measuring_jobs import MeasuringJobs
from nanbench.bench.workflow.options import Options
from nanbench.bench.workflow.preparing import Preparation
from nanbench.bench.workflow.quoting import Quotes
from nanbench.bench.workflow.report_needs import ReportNeeds
from nanbench.bench.workflow.training_jobs import TrainingJobs
from nanbench.errors import InputError, require_known

_MAIN_TABLES = ("nan_incidence", "throughput", "wer")
REPORT_FILES = ["summary.txt", *(f"{table}.{ending}" for table in _MAIN_TABLES for ending in ("md", "csv", "tex"))]


class Plan:
    """A plan turns a suite into jobs, and says which of them are left to do.

    It is made anew whenever Snakemake reads the Snakefile. The rules read their jobs from `corpora`, `training`
    and `measuring`, and a report's inputs from `needs`.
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
        self.needs = ReportNeeds(self.suite, self.out)
        self._add_runs()
        for timed in self._suite.timed:
            for recipe in timed.recipes:
                self.needs.add(recipe, self._unless_on_trial(self.measuring.add(timed, recipe)))

    def _unless_on_trial(self, paths: list[str]) -> list[str]:
        """With a remedy on trial, the rest of the suite is reported only as far as it is done."""
        if self.options.remedy:
            return list(filter(_exists, paths))
        return paths

    def _add_runs(self) -> None:
        remedy = self.options.remedy
        trials = self._suite.trials_of(remedy, self._path) if remedy else []
        groups = list(filter(self._has_its_corpus, (*self._suite.groups, *trials)))
        suite = self._suite.model_copy(update={"groups": groups})
        families = list(families_of(suite, self._path, trials, self._quotes))
        for family in families:
            if self._is_wanted(family) and not family.quoted and family.spec.reads_video:
                self.training.filmed.add(family.group.corpus)
        climbed = {(group.corpus, recipe) for group in groups if group.stress == "hard" for recipe in group.recipes}
        for family in families:
            self._add_family(family, has_ladder=(family.group.corpus, family.spec.recipe) in climbed)

    def _has_its_corpus(self, group: Group) -> bool:
        return not group.optional or self.corpora.is_on_disk(group.corpus)

    def _is_wanted(self, family: Family) -> bool:
        if self._wanted_recipes and family.spec.recipe not in self._wanted_recipes:
            return False
        return family.is_trial or not self.options.remedy

    def _add_family(self, family: Family, *, has_ladder: bool) -> None:
        group, spec, forks, quoted, is_trial = family
        paths = quoted or self.training.add_family(group, spec, forks, self._suite.resources_of(group))
        needed = paths if is_trial else self._unless_on_trial(paths)
        if group.is_sweep and has_ladder:
            self.needs.add_to_ladder(group.corpus, spec, paths, is_sweep=True)
        elif group.stress == "hard":
            whole_or_none = paths if needed == paths else []
            self.needs.add_to_ladder(group.corpus, spec, whole_or_none, is_sweep=False)
        else:
            self.needs.add(spec.recipe, needed)

    @cached_property
    def _inputs(self) -> dict[str, list[str]]:
        return self.training.inputs()

    def made_from(self, scope: str) -> list[str]:
        """Gives what the report's runs are made from, unless it was deleted after its use."""
        found: set[str] = set()
        waiting = self.needs.so_far(scope)
        while waiting:
            path = waiting.pop()
            for each in self._inputs.get(path, []):
                if each not in found and (_exists(each) or not _exists(path)):
                    found.add(each)
                    waiting.append(each)
        return sorted(found)

    @property
    def wanted_scopes(self) -> list[str]:
        return list(map(self.needs.scope_of, self._wanted_recipes)) or [self.suite]

    def wanted_files(self) -> set[str]:
        """Gives the most that the reports which were asked for may be made from."""
        return {path for scope in self.wanted_scopes for path in self.needs.at_most(scope)}

    def left_to_do(self) -> tuple[dict[str, RunSpec], dict[str, tuple[float, list[RunSpec]]]]:
        """Gives the most training and timing that the goals may still need."""
        left: set[str] = set()
        waiting = list(self.wanted_files())
        while waiting:
            path = waiting.pop()
            if path not in left and not _exists(path):
                left.add(path)
                waiting += self._inputs.get(path, [])
        specs = {name: spec for name, spec in self.training.specs.items() if self.training.record_of(name) in left}
        timed = {name: each for name, each in self.measuring.timed.items() if self.measuring.speed_of(name) in left}
        return specs, timed

    def finished_records(self) -> list[str]:
        """Gives what the suite's jobs have measured here."""
        return list(filter(_exists, [*map(self.training.record_of, self.training.train), *self.measuring.files()]))

    def report_files(self, recipe: str | None = None) -> list[str]:
        """Names the files of the suite's report, or of one recipe's."""
        scope = self.needs.scope_of(recipe)
        return [f"{self.out}/report/{scope}/{name}" for name in REPORT_FILES]

    def require_goals(self, goals: Iterable[str]) -> None:
        """Of a misspelt recipe, Snakemake alone would say that no rule makes such a file."""
        for name in goals:
            if name in self.recipes and self.needs.scope_of(name) not in self.needs.fixed:
                raise InputError(f"The suite {self.suite} has no run of {name}. Choose one with --config suite=NAME.")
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
