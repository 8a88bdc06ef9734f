"""The intervals in the tables, and the one way in which two cells are compared."""

import functools
import math
from collections.abc import Mapping, Sequence
from statistics import fmean, stdev
from typing import NamedTuple

from scipy import stats

from nanbench.bench.records import Record
from nanbench.bench.scoring.wer import WordErrors

_LEVEL = 0.05


@functools.cache
def wilson_interval(failures: int, runs: int) -> tuple[float, float]:
    """Returns the 95% interval, in percent."""
    low, high = stats.binomtest(failures, runs).proportion_ci(method="wilson")
    return 100 * float(low), 100 * float(high)


def wer_over_seeds(runs: Sequence[WordErrors]) -> tuple[float, float, float]:
    """Returns the mean, and the span of the runs' intervals.

    Pooling would count the same utterances as new evidence.
    """
    lows, highs = zip(*(run.interval() for run in runs), strict=True)
    return fmean(run.wer or 0 for run in runs), min(lows), max(highs)


def comparable_errors(runs: Sequence[Record], beside: Sequence[Record] = ()) -> dict[int, WordErrors]:
    """Returns each seed's errors, in the first way of reading that all these runs have.

    Without ESPnet a hybrid system is read greedily, under the same key. That is never pooled with a joint search.
    """
    everyones = [run.readings for run in (*runs, *beside) if run.readings]
    first = everyones[0] if everyones else {}
    shared = (name for name in first if all(name in own for own in everyones))
    reading = next(shared, "")
    errors = {run.seed: WordErrors.from_tally(run.readings[reading].tally) for run in runs if reading in run.readings}
    return {seed: some for seed, some in errors.items() if some.words}


def wers(runs: Sequence[Record]) -> list[float]:
    """Returns the WERs of the runs that stayed finite."""
    return [errors.wer or 0 for errors in comparable_errors(runs).values()]


class Difference(NamedTuple):
    """This is a paired difference in points of WER, with Student's 95% interval for it alone."""

    mean: float
    low: float
    high: float
    pairs: int
    p_value: float

    @property
    def is_shown(self) -> bool:
        return self.p_value < _LEVEL


def paired_difference(runs: Sequence[Record], baseline: Sequence[Record]) -> Difference | None:
    """Compares over the seeds in which both stayed finite. It needs two of those, and two different sets of runs."""
    own = comparable_errors(runs, baseline)
    theirs = comparable_errors(baseline, runs)
    gaps = [(own[seed].wer or 0) - (theirs[seed].wer or 0) for seed in own if seed in theirs]
    if len(gaps) < 2 or set(map(id, runs)) == set(map(id, baseline)):
        return None
    mean = fmean(gaps)
    error = stdev(gaps) / math.sqrt(len(gaps))
    student = stats.t(len(gaps) - 1)
    reach = float(student.ppf(1 - _LEVEL / 2)) * error
    p_value = 2 * float(student.sf(abs(mean) / error)) if error else float(mean == 0)
    return Difference(mean, mean - reach, mean + reach, len(gaps), p_value)


def with_holms_correction[K](differences: Mapping[K, Difference]) -> dict[K, Difference]:
    """Raises the p-values of one table, so that the chance of any false difference in it is at most 5%."""
    corrected = dict(differences)
    highest = 0.0
    for rank, (name, difference) in enumerate(sorted(differences.items(), key=lambda item: item[1].p_value)):
        highest = max(highest, min(1.0, (len(differences) - rank) * difference.p_value))
        corrected[name] = difference._replace(p_value=highest)
    return corrected
