"""Whether two runs of one cell agree. Other hardware rounds otherwise, so only the findings need be the same."""

from collections.abc import Sequence
from dataclasses import dataclass

from nanbench.bench.analysis.outcomes import judged, outcome_of
from nanbench.bench.analysis.statistics import comparable_errors
from nanbench.bench.records import Record
from nanbench.bench.report.words import origins

_OTHER_HARDWARE = "\nThis hardware rounds otherwise than the record's. docs/tables.md says what to expect."


@dataclass(frozen=True)
class Agreement:
    """This is the verdict on two runs, with the table that sets them side by side."""

    agrees: bool
    finding: str
    lines: list[list[str]]


def compare(old: Record, new: Record, beside: Sequence[Record] = ()) -> Agreement:
    """Speaks in the tables' words. `beside` are the old run's neighbours there, by which a collapse is judged."""
    old = judged([old], beside)[0]
    new = new.model_copy(update={"nominal_wer": old.nominal_wer})
    columns = [_facts(run, [old, new]) for run in (old, new)]
    lines = [[name, *(column[name] for column in columns)] for name in columns[0]]
    lines = [["", "the record", "this run"], *(line for line in lines if any(line[1:]))]
    same = {
        "outcome": outcome_of(old) is outcome_of(new),
        "cause": origins([old]) == origins([new]),
        "WER": _wers_overlap(old, new),
    }
    differing = [name for name, holds in same.items() if not holds]
    if differing:
        hint = "" if old.hardware == new.hardware else _OTHER_HARDWARE
        return Agreement(False, f"DISAGREES in its {' and '.join(differing)}.{hint}", lines)
    if old.repeats(new):
        return Agreement(True, "agrees, to every digit of its curves and scores.", lines)
    return Agreement(True, "agrees in outcome and cause, and in WER within the intervals. Its digits differ.", lines)


def _facts(run: Record, both: list[Record]) -> dict[str, str]:
    errors = comparable_errors([run], both).values()
    return {
        "hardware": run.hardware,
        "outcome": outcome_of(run).word,
        "updates": str(run.updates),
        "first appears in": origins([run]),
        "WER, %": "".join("{:.1f} ({:.1f}–{:.1f})".format(each.wer or 0, *each.interval()) for each in errors),
    }


def _wers_overlap(old: Record, new: Record) -> bool:
    errors = [*comparable_errors([old], [new]).values(), *comparable_errors([new], [old]).values()]
    if len(errors) < 2:
        return not (old.readings or new.readings)
    lows, highs = zip(errors[0].interval(), errors[1].interval(), strict=True)
    return max(lows) <= min(highs)
