"""The remedies that were tried on one workload, best first."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import median
from typing import Any, NamedTuple

from nanbench.bench.analysis.grouping import Arm, Row, Workload, grouped
from nanbench.bench.analysis.outcomes import Outcome, outcomes
from nanbench.bench.analysis.speed import Ratio, Speed
from nanbench.bench.analysis.statistics import Difference, paired_difference, wers, with_holms_correction
from nanbench.bench.config.protocol import BASELINES, BF16_TRUE
from nanbench.bench.records import Record


@dataclass(frozen=True)
class Trial:
    """This is one remedy in one precision, with its runs."""

    row: Row
    arm: Arm
    added: dict[str, Any]  # settings beyond those of the workload's plainest row

    @property
    def runs(self) -> list[Record]:
        return self.row.cells[self.arm]

    @property
    def rank(self) -> tuple[float, float, float]:
        """It orders by the share of runs that trained, then by the share that stayed finite, then by the median WER."""
        counts = outcomes(self.runs)
        total = len(self.runs)
        return -counts[Outcome.TRAINED] / total, counts[Outcome.NAN] / total, median(wers(self.runs) or [math.inf])


class Cost(NamedTuple):
    """This is the time of a remedy's run, as a multiple of that of `reported`."""

    time: Ratio
    hardware: str  # of the timing, which need not be that of the runs


@dataclass(frozen=True)
class Ranking:
    """These are the trials of one workload, best first."""

    workload: Workload
    trials: list[Trial]
    plain: Row

    def against_the_fix(self) -> dict[int, Difference]:
        """Gives the differences by each trial's place, corrected together. A trial in bf16 meets the fix in bf16."""
        found = {}
        for place, trial in enumerate(self.trials):
            fix = self.plain.at("fixed", "bf16" if trial.arm.precision == "bf16" else "fp16")
            difference = paired_difference(trial.runs, fix)
            if difference:
                found[place] = difference
        return with_holms_correction(found)

    def cost(self, trial: Trial, speeds: Sequence[Speed]) -> Cost | None:
        """Returns its run's time over that of `reported`, where the two were timed in turns in one precision."""
        own = [each for each in speeds if (each.recipe, each.size) == (self.workload.recipe, self.workload.size)]
        for speed in sorted(own, key=lambda each: (each.gpu is None, each.timings[0].precision == "fp32")):
            baseline, *others = speed.timings
            for timing in others if baseline.variant == "reported" else ():
                if (timing.variant, timing.precision) == (trial.arm.variant, baseline.precision) and speed.is_citable(
                    timing
                ):
                    value, low, high = timing.ratio
                    batches = _batches(trial.runs[0]) / _batches(self.plain.runs[0])
                    return Cost(Ratio(batches / value, batches / high, batches / low), speed.hardware)
        return None


def _batches(run: Record) -> int:
    return int(run.config.get("batches", {}).get("enlarge", 1))


def _ranked_arms(row: Row) -> list[Arm]:
    """The fix in fp32 is no remedy, and bf16-true has a table of its own."""
    return [arm for arm in row.cells if arm != ("fixed", "fp32") and arm.precision != BF16_TRUE]


def rankings(rows: list[Row]) -> Iterator[Ranking]:
    """Gives a ranking for each workload on which more than `reported` and `fixed` ran.

    Another precision alone is a remedy too.
    """
    for workload, some in grouped(rows, lambda row: row.workload).items():
        plain = some[0]
        trials = []
        if all(arm.variant in BASELINES for row in some for arm in _ranked_arms(row)):
            continue
        for row in some:
            added = {key: value for key, value in row.settings.items() if plain.settings.get(key, ...) != value}
            trials += [Trial(row, arm, added) for arm in _ranked_arms(row)]
        yield Ranking(workload, sorted(trials, key=lambda trial: trial.rank), plain)
