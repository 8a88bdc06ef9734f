"""Corpus word error rate and its bootstrap interval. Needs no torch."""

import functools
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

import kaldialign
import numpy as np

from nanbench.bench.corpora.text import foldings, is_unspaced

_RESAMPLES = 2000
Unit = Literal["word", "character"]
BY_CHARACTER = "The text has no spaces between its words, so errors are counted by character."


def unit_for(texts: Iterable[str]) -> Unit:
    return "character" if is_unspaced(texts) else "word"


def _units(text: str, unit: Unit) -> list[str]:
    if unit == "word":
        return text.split()
    return list(text.replace(" ", ""))


def _errors(said: list[str], heard: list[str]) -> tuple[int, int]:
    return kaldialign.edit_distance(said, heard)["total"] if said else len(heard), len(said)


@dataclass(frozen=True)
class WordErrors:
    """`tally` holds (errors, words, how many utterances have just those counts): all that the interval needs."""

    tally: tuple[tuple[int, int, int], ...]

    @classmethod
    def between(cls, references: Iterable[str], hypotheses: Iterable[str], unit: Unit = "word") -> "WordErrors":
        counts: Counter[tuple[int, int]] = Counter()
        for pair in zip(references, hypotheses, strict=True):
            counts[min(_errors(_units(said, unit), _units(heard, unit)) for said, heard in foldings(*pair))] += 1
        return cls._of(counts)

    @classmethod
    def _of(cls, counts: Counter[tuple[int, int]]) -> "WordErrors":
        return cls(tuple(sorted((errors, words, count) for (errors, words), count in counts.items())))

    @classmethod
    def from_tally(cls, tally: Iterable[Sequence[int]]) -> "WordErrors":
        return cls(tuple((errors, words, count) for errors, words, count in tally))

    def __add__(self, other: "WordErrors") -> "WordErrors":
        counts: Counter[tuple[int, int]] = Counter()
        for errors, words, count in (*self.tally, *other.tally):
            counts[errors, words] += count
        return self._of(counts)

    @property
    def errors(self) -> int:
        return sum(errors * count for errors, _, count in self.tally)

    @property
    def words(self) -> int:
        return sum(words * count for _, words, count in self.tally)

    @property
    def utterances(self) -> int:
        return sum(count for _, _, count in self.tally)

    @property
    def wer(self) -> float | None:
        return 100 * self.errors / self.words if self.words else None

    def interval(self) -> tuple[float, float]:
        """Returns the 95% percentile bootstrap over utterances, in percent."""
        errors, words, counts = zip(*self.tally, strict=True)
        drawn = _resampled(counts)
        rates = np.sort(100 * (drawn @ np.array(errors, float)) / np.maximum(drawn @ np.array(words, float), 1))
        low, high = np.interp([0.025 * (_RESAMPLES - 1), 0.975 * (_RESAMPLES - 1)], np.arange(_RESAMPLES), rates)
        return float(low), float(high)


@functools.lru_cache(maxsize=512)
def _resampled(counts: tuple[int, ...]) -> np.ndarray:
    # The legacy generator's stream is frozen, so a table comes out the same under every NumPy.
    return np.random.RandomState(0).multinomial(sum(counts), np.array(counts) / sum(counts), _RESAMPLES).astype(float)
