"""The three ways in which a run can end. Every table and page judges runs by this one rule."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from enum import StrEnum
from statistics import median

from nanbench.bench.records import Record
from nanbench.bench.scoring.wer import WordErrors

_NOTHING_HEARD = 100  # percent WER
COLLAPSE_RULE = (
    "A collapsed run stayed finite, with a WER more than halfway from its system's nominal fp32 WER to 100%."
)


class Outcome(StrEnum):
    """The values are those of main.csv."""

    NAN = "nan"
    COLLAPSED = "collapsed"
    TRAINED = "trained"

    @property
    def word(self) -> str:
        return "NaN" if self is Outcome.NAN else self.value


def wer_of(run: Record) -> float | None:
    """Returns the test split's WER, by the system's own way of reading.

    A run of a sweep has only the validation split.
    """
    whole = [score for score in run.scores if (score.subset, score.condition) == (None, "clean")]
    wanted = "validation" if run.is_sweep else "test"
    return next((WordErrors.from_tally(score.tally).wer for score in whole if score.split == wanted), None)


def judged(runs: Sequence[Record], beside: Sequence[Record] = ()) -> list[Record]:
    """Gives each run the nominal fp32 WER of its system, from these runs and those beside them."""
    nominal: dict[tuple[object, ...], dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for run in {(run.hardware, _system(run), run.key): run for run in (*beside, *runs)}.values():
        wer = wer_of(run)
        if run.is_nominal and run.precision == "fp32" and run.parent is None and wer is not None:
            nominal[_system(run)][run.variant].append(wer)
    # Where `reported` has no WER even in fp32, its fix says what the system can reach.
    medians = {system: median(wers["reported"] or wers["fixed"] or [0]) for system, wers in nominal.items()}
    return [run.model_copy(update={"nominal_wer": medians.get(_system(run), 0)}) for run in runs]


def _system(run: Record) -> tuple[object, ...]:
    return run.recipe, run.size, run.corpus, run.data.identity, run.is_sweep


def outcome_of(run: Record) -> Outcome:
    """A run without a WER, such as one of pre-training alone, has collapsed if it is no better than guessing."""
    if run.ended_in_nan:
        return Outcome.NAN
    wer = wer_of(run)
    if wer is None:
        has_collapsed = run.outcome == "stalled"
    else:
        has_collapsed = wer >= _NOTHING_HEARD or wer > (run.nominal_wer + _NOTHING_HEARD) / 2
    return Outcome.COLLAPSED if has_collapsed else Outcome.TRAINED


def outcomes(runs: Iterable[Record]) -> Counter[Outcome]:
    return Counter(map(outcome_of, runs))


def mostly(outcome: Outcome, runs: Sequence[Record]) -> bool:
    return 2 * outcomes(runs)[outcome] > len(runs)


def is_due_to_precision(run: Record, in_fp32: Sequence[Record]) -> bool | None:
    """A failure is the precision's only if the same seed trains in fp32. None if it trained, or has no such twin."""
    twins = [twin for twin in in_fp32 if twin.seed == run.seed]
    if outcome_of(run) is Outcome.TRAINED or not twins:
        return None
    return outcome_of(twins[0]) is Outcome.TRAINED
