"""The intervals in the tables."""

import functools
from collections.abc import Sequence
from statistics import fmean

from scipy.stats import binomtest

from nanbench.scoring.wer import WordErrors


@functools.cache
def wilson_interval(failures: int, runs: int) -> tuple[float, float]:
    """95%, in percent."""
    low, high = binomtest(failures, runs).proportion_ci(method="wilson")
    return 100 * float(low), 100 * float(high)


def wer_over_seeds(runs: Sequence[WordErrors]) -> tuple[float, float, float]:
    """The mean, and the span of the runs' intervals. Pooling would count the same utterances as new evidence."""
    lows, highs = zip(*(run.interval() for run in runs), strict=True)
    return fmean(run.wer or 0 for run in runs), min(lows), max(highs)
