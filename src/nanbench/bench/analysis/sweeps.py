"""Choosing a recipe's hard workload from a sweep of its peak rate."""

from nanbench.bench.analysis.grouping import Arm, grouped
from nanbench.bench.analysis.outcomes import Outcome, mostly
from nanbench.bench.records import Record

RULE = "The hard workload is the lowest peak at which most reported fp16 runs turn NaN while some remedy still trains."
FAILING = Arm("reported", "fp16")


def hard_stress(sweep: list[Record]) -> float | None:
    """Of one recipe. None if no peak that was tried is such a one."""
    for stress, runs in sorted(grouped(sweep, lambda run: run.stress).items()):
        reported = [run for run in runs if (run.variant, run.precision) == FAILING]
        cells = grouped(runs, lambda run: (run.variant, run.precision, run.settings_key)).values()
        if mostly(Outcome.NAN, reported) and any(mostly(Outcome.TRAINED, some) for some in cells):
            return stress
    return None
