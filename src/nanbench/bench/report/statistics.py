"""The intervals in the tables."""

import functools
import math
from collections.abc import Sequence
from statistics import fmean, variance

from scipy.stats import binomtest, ttest_ind

from nanbench.bench.scoring.wer import WordErrors


@functools.cache
def wilson_interval(failures: int, runs: int) -> tuple[float, float]:
    """95%, in percent."""
    low, high = binomtest(failures, runs).proportion_ci(method="wilson")
    return 100 * float(low), 100 * float(high)


def ratio_interval(these: Sequence[float], those: Sequence[float]) -> tuple[float, float, float]:
    """The ratio of the geometric means, and Welch's 95% interval for it. Each side needs two values."""
    logs = [[math.log(value) for value in side] for side in (these, those)]
    ratio = math.exp(fmean(logs[0]) - fmean(logs[1]))
    if not any(map(variance, logs)):
        return ratio, ratio, ratio
    low, high = ttest_ind(*logs, equal_var=False).confidence_interval()
    return ratio, math.exp(low), math.exp(high)


def wer_over_seeds(runs: Sequence[WordErrors]) -> tuple[float, float, float]:
    """The mean, and the span of the runs' intervals. Pooling would count the same utterances as new evidence."""
    lows, highs = zip(*(run.interval() for run in runs), strict=True)
    return fmean(run.wer or 0 for run in runs), min(lows), max(highs)
