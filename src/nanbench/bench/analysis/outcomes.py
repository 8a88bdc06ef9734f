"""The three ways in which a run can end. Every table and page judges runs by this one rule."""

from collections import Counter
from collections.abc import Iterable
from enum import StrEnum

from nanbench.bench.records import Record
from nanbench.bench.scoring.wer import WordErrors

COLLAPSED_ABOVE = 50  # percent WER
RULE = f"A run ends in NaN, or stays finite and collapses to a WER over {COLLAPSED_ABOVE}%, or has trained."


class Outcome(StrEnum):
    NAN = "nan"
    COLLAPSED = "collapsed"
    TRAINED = "trained"


def wer_of(run: Record) -> float | None:
    """By the system's own way of reading, on the test split. A run of a sweep has only the validation split."""
    whole = [score for score in run.scores if (score.subset, score.condition) == (None, "clean")]
    wanted = "validation" if run.is_sweep else "test"
    return next((WordErrors.from_tally(score.tally).wer for score in whole if score.split == wanted), None)


def outcome_of(run: Record) -> Outcome:
    """A run without a WER, such as one of pre-training alone, has collapsed if it is no better than guessing."""
    if run.outcome == "diverged":
        return Outcome.NAN
    wer = wer_of(run)
    has_collapsed = run.outcome == "stalled" if wer is None else wer > COLLAPSED_ABOVE
    return Outcome.COLLAPSED if has_collapsed else Outcome.TRAINED


def outcomes(runs: Iterable[Record]) -> Counter[Outcome]:
    return Counter(map(outcome_of, runs))


def mostly(outcome: Outcome, runs: list[Record]) -> bool:
    return 2 * outcomes(runs)[outcome] > len(runs)
