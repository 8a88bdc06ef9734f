"""Choosing a recipe's hard workload from a sweep of its peak rate. Only fp32 has a say."""

from collections.abc import Sequence
from statistics import median

from nanbench.bench.analysis.grouping import Arm, grouped
from nanbench.bench.analysis.outcomes import wer_of
from nanbench.bench.records import Record

ALLOWED_POINTS = 10  # of WER
DECIDING = Arm("reported", "fp32")
RULE = (
    "The hard workload is the highest peak at which reported still trains well in fp32: in every seed, with a "
    f"validation WER at most {ALLOWED_POINTS} points above its nominal one."
)


def highest_good_wer(sweep: Sequence[Record]) -> float | None:
    """Gives the worst validation WER that still counts as training well, by one recipe's nominal runs."""
    wers = [wer_of(run) for run in deciding_runs(sweep) if run.is_nominal]
    found = [wer for wer in wers if wer is not None]
    return median(found) + ALLOWED_POINTS if found else None


def hard_stress(sweep: Sequence[Record]) -> float | None:
    """Gives the last peak below the first that fails, in one recipe's sweep. None if even the lowest fails."""
    limit = highest_good_wer(sweep)
    hard = None
    stressed = (run for run in deciding_runs(sweep) if not run.is_nominal)
    for stress, runs in sorted(grouped(stressed, lambda run: run.stress).items()):
        if limit is None or any(wer is None or wer > limit for wer in map(wer_of, runs)):
            break
        hard = stress
    return hard


def deciding_runs(sweep: Sequence[Record]) -> list[Record]:
    return [run for run in sweep if Arm(run.variant, run.precision) == DECIDING]
