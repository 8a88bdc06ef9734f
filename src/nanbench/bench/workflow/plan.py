"""The plan behind the Snakefile: every job's files and arguments, checked before any job starts."""

import re
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any

from nanbench.bench.analysis.memory import MEMORY_FILE
from nanbench.bench.analysis.speed import SPEED_FILE, speed_name
from nanbench.bench.config.cell import Cell, digest
from nanbench.bench.config.forking import fork_at, is_worth_forking
from nanbench.bench.config.protocol import BASELINES
from nanbench.bench.config.recipes import find_recipe, recipe_files
from nanbench.bench.config.settings import Settings, validated
from nanbench.bench.config.suites import Resources, SuiteCorpus, Timed, find_suite
from nanbench.bench.corpora.archives import find_archive
from nanbench.bench.corpora.catalogue import CORPORA, GENERATED, missing_corpus
from nanbench.bench.home import HOME
from nanbench.bench.records import Record, file_name, published_records
from nanbench.bench.workflow.jobs import Job, recipe_arguments, setting_arguments
from nanbench.errors import InputError, require_known
from nanbench.files import read_text

_SNAKEMAKE_SYNTAX = re.compile(r"[{}\x00-\x1f]|<\w+>")  # wildcards and path variables
_RESULTS = HOME / "results"
_LONGEST_NAME = 240  # bytes, of a folder
_MAIN_TABLES = ("nan_incidence", "throughput", "wer")
REPORT_FILES = ["summary.txt", *(f"{table}.{ending}" for table in _MAIN_TABLES for ending in ("md", "csv", "tex"))]
Published = dict[tuple[str, str], list[Path]]  # by corpus and key


class Options(Settings):
    """The keys of Snakemake's `--config`."""

    suite: str = "quick"
    corpora: str | None = None
    out: str = "out"
    download: bool = False
    mirror: str | None = None
    published: str = "any"


class Plan:
    """Each table maps a rule's wildcard to its job."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        options = validated(Options, {key: str(value) for key, value in config.items()}, "--config")
        if not options.out or _SNAKEMAKE_SYNTAX.search(options.out):
            raise InputError(f"--config out={options.out}: Snakemake needs a path, and one without {{ }} or <name>.")
        self._options, self.out = options, str(Path(options.out).expanduser())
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
        self.own_code: dict[str, tuple[str, str]] = {}  # a cell's recipe, and its Python file
        self._ramps: dict[str, dict[str, dict[str, None]]] = defaultdict(dict)  # by report and ramp, its forks' records
        records: dict[str, dict[str, None]] = defaultdict(dict)
        published, computations = self._published(), set[tuple[str, str]]()
        for group, cell in self._suite.cells(self._path):
            scopes, forks = (self.suite, f"{self.suite}-{cell.recipe}"), group.forks_of(cell, self._path)
            if cell.variant in BASELINES and not forks:  # the first one's record will stand for its twin
                if (group.corpus, cell.computation) in computations:
                    continue
                computations.add((group.corpus, cell.computation))
            if not (done := _published_family(published, group.corpus, cell, forks)):
                resources = self._suite.resources_of(group)
                name = self._add_cell(group.corpus, cell, resources, alone=group.alone)
                done = [self._record_of(name)]
                later = [self._record_of(self._add_cell(group.corpus, fork, resources, parent=name)) for fork in forks]
                for scope in scopes if cell.config.ramp and forks else ():
                    self._ramps[scope].setdefault(name, {}).update(dict.fromkeys(later))
                done += [] if cell.config.ramp else later
            for scope in scopes:
                records[scope] |= dict.fromkeys(done)
        for timed in self._suite.timed:
            for recipe in timed.recipes:
                files = [*self._add_speed(timed, recipe), *self._add_memory(recipe)]
                for scope in (self.suite, f"{self.suite}-{recipe}"):
                    records[scope] |= dict.fromkeys(files)
        self.report = {scope: Job(list(paths)) for scope, paths in records.items()}

    def ramp_forks(self, scope: str, await_end: Callable[[str], object]) -> list[str]:
        """`await_end` raises until that ramp has ended, which is how Snakemake learns to ask again."""
        inputs: list[str] = []
        for name, forks in self._ramps[scope].items():
            await_end(name)
            if (record := Path(self._record_of(name))).exists() and is_worth_forking(Record.read(record)):
                inputs += forks
        return inputs

    def ramp_ends(self, scope: str) -> list[str]:
        """Named at once, so that no ramp waits for another to be found."""
        return [f"{self.out}/cells/{name}/ended" for name in self._ramps[scope]]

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

    def closing_words(self, goals: Iterable[str]) -> str:
        folders = [self._report_folder(name) for name in goals if name in self.recipes] or [self._report_folder(None)]
        summaries = [Path(folder, "summary.txt") for folder in folders]
        return "".join(
            f"\n{read_text(path)}\nOpen {path.parent}/report.html. The tables are beside it.\n"
            for path in summaries
            if path.exists()
        )

    @cached_property
    def _published_on(self) -> str | None:
        """A pattern for the hardware whose published results may stand in for jobs."""
        if (wanted := self._options.published).lower() in ("none", "false"):
            return None
        known = [path.name for path in _RESULTS.glob("records/*")]
        require_known("hardware", wanted, ["any", "none", *known], "published")
        return "*" if wanted == "any" else wanted

    def _published(self) -> Published:
        is_reused = self._published_on and self._suite.reuse_published
        return published_records(_RESULTS / "records", self._published_on or "") if is_reused else {}

    def _add_speed(self, timed: Timed, recipe: str) -> list[str]:
        baseline = timed.cells(recipe, self._suite.size, self._path)[0]
        name = speed_name(recipe, baseline.size, baseline.precision)
        is_reused = self._published_on and self._suite.reuse_published
        if is_reused and (done := sorted(_RESULTS.glob(f"speed/{self._published_on}/{name}/{SPEED_FILE}"))):
            return list(map(str, done))
        name += f"-{digest([timed.variants, timed.precisions, baseline.settings_key])}"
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

    def _add_corpus(self, name: str) -> str:
        if name not in self.prepare:
            corpus = self._suite.corpus(name, self._path)
            source = self._source(name, corpus)
            self.prepare[name] = Job(
                source.inputs, [corpus.kind, *source.arguments, "--name", name], self._suite.resources
            )
        return f"{self.out}/data/{name}"

    def _source(self, name: str, corpus: SuiteCorpus) -> Job:
        """A corpus on disk is used in place. An open one is fetched, unless a `corpora` folder was meant to have it."""
        kind, options = CORPORA[corpus.kind], self._options
        folder = corpus.source or kind.folder
        if corpus.kind in (*GENERATED, "hub") or not folder:
            return Job([], [folder] if folder else [])
        path = (Path(options.corpora or "corpora").expanduser() / Path(folder).expanduser()).resolve()
        parts = corpus.download or kind.download
        if path.exists():
            return Job([], [str(path)])
        if parts and (options.download or not (options.corpora or corpus.source)):
            for part in parts:
                find_archive(corpus.kind, part)
                mirror = ["--mirror", options.mirror] if options.mirror else []
                self.download[f"{name}/{part}"] = Job([], [corpus.kind, part, *mirror])
            return Job([f"{self.out}/downloads/{name}/{part}.done" for part in parts], [f"{self.out}/downloads/{name}"])
        problem = f"{missing_corpus(corpus.kind, path)} Name the folder that holds {folder}/ with --config corpora=DIR"
        if parts:
            raise InputError(f"{problem}, or add download=true.")
        # No error yet, so that a dry run can list its jobs and the other corpora's cells can go ahead.
        print(f"nanbench: {problem}.", file=sys.stderr)
        return Job([], [str(path)])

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
        if cell.config.system.endswith(".py"):
            self.own_code[name] = cell.recipe, cell.config.system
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
    for parent in filter(is_worth_forking, map(Record.read, list(paths))) if forks else ():
        found = [published.get((corpus, fork_at(fork, parent).key), []) for fork in forks]
        if not all(found):
            return []
        paths += chain(*found)
    return list(map(str, paths))
