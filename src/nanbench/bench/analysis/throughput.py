"""The speed of each of a recipe's six cells, on each machine."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import median
from typing import NamedTuple

from nanbench.bench.analysis.grouping import SIX_ARMS, Arm, Row, grouped, rows_of
from nanbench.bench.analysis.speed import IDLE_CORES, Speed
from nanbench.bench.config.protocol import BASELINES, BF16_TRUE, TF32
from nanbench.bench.records import Record

TIMED_ARMS = [Arm(variant, precision) for variant in BASELINES for precision in ("fp32", TF32, "bf16", "fp16")]


class Pace(NamedTuple):
    """This is the speed of one cell, with what to beware of."""

    speech_per_second: float
    peak_memory_mb: float
    is_alone: bool  # no other work shared the machine
    is_finite: bool = True
    is_native: bool = True  # the device has this precision's arithmetic


@dataclass(frozen=True)
class Throughput:
    """These are the speeds of a recipe's cells on one machine."""

    hardware: str
    recipe: str
    size: str
    corpus: str | None  # None for made-up batches
    batch_seconds: float
    in_turns: bool
    cells: dict[Arm, Pace]
    is_quoted: bool


def is_of_the_six_cells(speed: Speed) -> bool:
    arms = [Arm(timing.variant, timing.precision) for timing in speed.timings]
    return arms[:1] == SIX_ARMS[:1] and set(arms) <= set(TIMED_ARMS)


def throughputs(records: Sequence[Record], speeds: Sequence[Speed]) -> list[Throughput]:
    """A recipe that was not timed in turns has the speeds of its runs. An emulated speed is left out."""
    timed = list(map(_in_turns, filter(is_of_the_six_cells, speeds)))
    known = {each.recipe for each in timed}
    left = [run for run in records if run.recipe not in known and _may_stand_in(run)]
    return [*timed, *(each for runs in grouped(left, lambda run: run.hardware).values() for each in _of_runs(runs))]


def _may_stand_in(run: Record) -> bool:
    return not run.is_sweep and run.precision != BF16_TRUE


def _in_turns(speed: Speed) -> Throughput:
    """A machine's speed wanders between two comparisons, so each speed is the baseline's times its own ratio."""
    baseline = speed.timings[0]
    cells = {}
    for timing in (timing for timing in speed.timings if not timing.emulated):
        pace = baseline.audio_seconds_per_second * (1 if timing is baseline else timing.ratio.value)
        cells[Arm(timing.variant, timing.precision)] = Pace(
            pace, timing.peak_memory_mb, timing.is_alone, timing.finite, speed.is_native(timing)
        )
    return Throughput(
        speed.hardware, speed.recipe, speed.size, speed.corpus, speed.batch_seconds, True, cells, speed.is_quoted
    )


def _of_runs(records: list[Record]) -> Iterator[Throughput]:
    for rows in grouped(rows_of(records), lambda row: row.workload[:5]).values():
        row = min(rows, key=_unfitness)
        cells = {arm: pace for arm in SIX_ARMS if (pace := _pace(row.at(*arm)))}
        first = row.runs[0]
        seconds = first.config.get("batches", {}).get("seconds", 0)
        yield Throughput(first.hardware, first.recipe, first.size, first.corpus, seconds, False, cells, first.is_quoted)


def _unfitness(row: Row) -> tuple[bool, int]:
    paces = [pace for arm in SIX_ARMS if (pace := _pace(row.at(*arm)))]
    return not (paces and all(pace.is_alone for pace in paces)), -len(paces)


def _pace(runs: list[Record]) -> Pace | None:
    timed = [run for run in runs if run.audio_seconds_per_second and not run.emulated]
    if not timed:
        return None
    return Pace(
        median(run.audio_seconds_per_second or 0 for run in timed),
        max(run.peak_memory_mb for run in timed),
        all((run.other_busy_cores or 0) <= IDLE_CORES for run in timed),
    )
