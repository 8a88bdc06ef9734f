"""The intervals in the tables."""

import functools
from collections.abc import Sequence
from statistics import fmean

from scipy.stats import binomtest

from nanbench.bench.records import Record
from nanbench.bench.scoring.wer import WordErrors


@functools.cache
def wilson_interval(failures: int, runs: int) -> tuple[float, float]:
    """95%, in percent."""
    low, high = binomtest(failures, runs).proportion_ci(method="wilson")
    return 100 * float(low), 100 * float(high)


def wer_over_seeds(runs: Sequence[WordErrors]) -> tuple[float, float, float]:
    """The mean, and the span of the runs' intervals. Pooling would count the same utterances as new evidence."""
    lows, highs = zip(*(run.interval() for run in runs), strict=True)
    return fmean(run.wer or 0 for run in runs), min(lows), max(highs)


def comparable_errors(runs: Sequence[Record], beside: Sequence[Record] = ()) -> tuple[str, list[WordErrors]]:
    """The first way of reading that all these runs have, and the errors of `runs` by it.

    Without ESPnet a hybrid system is read greedily, under the same key. That is never pooled with a joint search.
    """
    everyones = [run.readings for run in (*runs, *beside) if run.readings]
    shared = (name for name in (everyones[0] if everyones else ()) if all(name in own for own in everyones))
    reading = next(shared, "")
    errors = [WordErrors.from_tally(run.readings[reading].tally) for run in runs if reading in run.readings]
    return reading, [some for some in errors if some.words]


def errors_of(run: Record) -> WordErrors | None:
    return next(iter(comparable_errors([run])[1]), None)
