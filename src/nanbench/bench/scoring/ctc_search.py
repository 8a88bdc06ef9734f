"""The best transcript from CTC's log-probabilities: (frames, units), with the blank at 0."""

from collections import defaultdict
from itertools import groupby

import numpy as np

_NEGLIGIBLE = 1e-4


def greedy_search(log_probs: np.ndarray) -> list[int]:
    return [unit for unit, _ in groupby(log_probs.argmax(-1).tolist()) if unit]


def beam_search(log_probs: np.ndarray, beam: int) -> list[int]:
    """This is a prefix beam search without a language model.

    Each prefix holds its odds of ending in a blank, and not.
    """
    prefixes: dict[tuple[int, ...], list[float]] = {(): [1.0, 0.0]}
    for frame in np.exp(log_probs.astype(np.float64)):
        units = [unit for unit in np.argsort(-frame)[: beam + 1].tolist() if unit and frame[unit] > _NEGLIGIBLE]
        odds = frame.tolist()
        longer: dict[tuple[int, ...], list[float]] = defaultdict(lambda: [0.0, 0.0])
        for prefix, (in_blank, in_unit) in prefixes.items():
            longer[prefix][0] += (in_blank + in_unit) * odds[0]
            if prefix:
                longer[prefix][1] += in_unit * odds[prefix[-1]]
            for unit in units:
                repeats = prefix[-1:] == (unit,)
                longer[*prefix, unit][1] += (in_blank if repeats else in_blank + in_unit) * odds[unit]
        best = sorted(longer.items(), key=lambda item: -sum(item[1]))[:beam]
        top = sum(best[0][1]) or 1.0  # rescaling each frame keeps long utterances from underflowing
        prefixes = {prefix: [in_blank / top, in_unit / top] for prefix, (in_blank, in_unit) in best}
    return list(next(iter(prefixes)))
