"""Which runs may share a table, a row and a cell. Only the seeds of one cell are ever counted together."""

import json
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any, NamedTuple

from nanbench.bench.config.protocol import BASELINES, EVERY_PRECISION, PRECISIONS, PRETRAINING, PROTOCOL
from nanbench.bench.records import Record


def grouped[T, K: Hashable](items: Iterable[T], key: Callable[[T], K]) -> dict[K, list[T]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return dict(groups)


class Arm(NamedTuple):
    """This is a column of the tables: one variant in one precision."""

    variant: str
    precision: str


SIX_ARMS = [Arm(variant, precision) for variant in BASELINES for precision in PRECISIONS]


class Workload(NamedTuple):
    """This is what all the runs of a comparison have in common."""

    is_finetuning: bool  # first, so that such rows come last
    recipe: str
    corpus: str
    fingerprint: str
    size: str
    is_ramp: bool
    stress: float
    budget: int
    is_long: bool  # longer than its recipe's own budget

    @classmethod
    def of(cls, run: Record) -> "Workload":
        return cls(
            is_finetuning=run.config.get("system") == "finetune",
            recipe=run.recipe,
            corpus=run.corpus,
            fingerprint=run.data.identity,
            size=run.size,
            is_ramp=run.is_ramp,
            stress=run.stress,
            budget=run.budget,
            is_long=run.budget > run.full_budget,
        )

    @property
    def name(self) -> str:
        if self.is_ramp:
            return "ramp"
        if self.stress != 1:
            return "hard" if self.stress > 1 else "gentle"
        if self.size == PRETRAINING:
            return PRETRAINING
        return "long" if self.is_long else "nominal"


@dataclass(frozen=True, eq=False)
class Row:
    """This is a line of the tables: all the cells that were trained on one workload."""

    workload: Workload
    settings: dict[str, Any]  # the overrides that change what is trained
    repeat: int  # above 1 for more runs of the same cells and seeds, as after an edit or on another CPU
    cells: dict[Arm, list[Record]]  # each in the order of its seeds

    @property
    def runs(self) -> list[Record]:
        """A run that stands for two cells comes twice."""
        return [run for runs in self.cells.values() for run in runs]

    def at(self, variant: str, precision: str) -> list[Record]:
        return self.cells.get(Arm(variant, precision), [])


@dataclass(frozen=True)
class Section:
    """Runs in one arithmetic. All CPUs emulate the same one, and differ only in the order of their sums."""

    arithmetic: str
    protocol: int
    rows: list[Row]
    sweep: list[Record]
    pretraining_sweep: list[Record]  # its runs stop before they are fine-tuned, so they have no WER

    @classmethod
    def of(cls, arithmetic: str, protocol: int, runs: list[Record]) -> "Section":
        rows = rows_of(run for run in runs if not run.is_sweep)
        swept = grouped((run for run in runs if run.is_sweep), lambda run: run.is_only_pretrained)
        return cls(arithmetic, protocol, rows, swept.get(False, []), swept.get(True, []))

    @property
    def runs(self) -> list[Record]:
        return runs_of(self.rows)


def runs_of(rows: Iterable[Row]) -> list[Record]:
    """Returns each run once, though it may stand for two cells."""
    return list({id(run): run for row in rows for run in row.runs}.values())


def sections(records: Iterable[Record]) -> list[Section]:
    """The current protocol's come first, and among them the GPUs'."""

    def place(run: Record) -> tuple[int, bool, str]:
        protocol = PROTOCOL if run.holds_under(PROTOCOL) else run.protocol
        arithmetic = "CPU" if run.on_cpu else run.hardware
        return -protocol, run.on_cpu, arithmetic

    return [Section.of(name, -protocol, runs) for (protocol, _, name), runs in sorted(grouped(records, place).items())]


def rows_of(records: Iterable[Record]) -> list[Row]:
    records = list(records)
    # A record of release 0.1 knows its data only as a whole. Later runs on the same whole join it.
    known_whole = {(run.recipe, run.data.fingerprint) for run in records if run.data.sound is None}

    def workload_of(run: Record) -> Workload:
        is_whole = (run.recipe, run.data.fingerprint) in known_whole
        if is_whole:
            return Workload.of(run)._replace(fingerprint=run.data.fingerprint)
        return Workload.of(run)

    groups = grouped(records, lambda run: (workload_of(run), len(_settings(run)), json.dumps(_settings(run))))
    return [
        Row(workload, _settings(runs[0]), repeat, _with_twins(cells))
        for (workload, *_), runs in sorted(groups.items())
        for repeat, cells in enumerate(_layers(runs), 1)
    ]


def distinct_runs(records: list[Record]) -> list[Record]:
    """Returns the distinct ones among records of one cell and seed.

    A record that is given twice, or repeated to every digit, is still one run.
    """
    runs: list[Record] = []
    for record in records:
        runs = [run for run in runs if not run.repeats(record)] + [record]
    return sorted(runs, key=lambda run: (run.outcome, run.final_loss or 0))


def machines(records: Iterable[Record]) -> str:
    return "; ".join(sorted({record.hardware for record in records}))


def _settings(run: Record) -> dict[str, Any]:
    """The budget is a part of the workload, and how much is scored changes no training."""
    kept = (key for key in sorted(run.overrides) if not key.endswith("updates") and not key.startswith("decoding"))
    return {key: run.overrides[key] for key in kept}


def _version(run: Record) -> str:
    """Tells apart what an edited recipe or model gave. Where a fork stops depends on its parent's seed."""
    if run.is_ramp:
        return json.dumps(run.config | {"stop_at": None}, sort_keys=True)
    return run.settings_key + (run.code or "")


def _layers(runs: list[Record]) -> Iterator[dict[Arm, list[Record]]]:
    """Gives a row's cells, usually once.

    A further layer takes the runs that must not be counted with those of the first.
    """
    by_variant = [sorted(grouped(some, _version).items()) for some in grouped(runs, lambda run: run.variant).values()]
    for versions in zip_longest(*by_variant):
        alike = [run for version in filter(None, versions) for run in version[1]]
        by_arm = grouped(alike, lambda run: Arm(run.variant, run.precision))
        arms = sorted(by_arm, key=_order)
        for layer in zip_longest(*(list(_repeats(by_arm[arm])) for arm in arms)):
            yield {arm: some for arm, some in zip(arms, layer, strict=True) if some}


def _repeats(runs: list[Record]) -> Iterator[list[Record]]:
    for _, alike in sorted(grouped(runs, lambda run: bool(run.parent)).items()):
        seeds = [distinct_runs(some) for _, some in sorted(grouped(alike, lambda run: run.seed).items())]
        yield from (list(filter(None, some)) for some in zip_longest(*seeds))


def _order(arm: Arm) -> tuple[int, str, int]:
    return (*BASELINES, arm.variant).index(arm.variant), arm.variant, EVERY_PRECISION.index(arm.precision)


def _with_twins(cells: dict[Arm, list[Record]]) -> dict[Arm, list[Record]]:
    """Cells that are one computation run once. That run fills the other cell too."""
    filled = {arm: list(runs) for arm, runs in cells.items()}
    for run in (run for runs in cells.values() for run in runs):
        for arm in (Arm(variant, run.precision) for variant in run.stands_for if run.variant in BASELINES):
            twins = filled.setdefault(arm, [])
            if all(other.seed != run.seed and bool(other.parent) == bool(run.parent) for other in twins):
                twins.append(run)
    return {arm: sorted(filled[arm], key=lambda run: run.seed) for arm in sorted(filled, key=_order)}
