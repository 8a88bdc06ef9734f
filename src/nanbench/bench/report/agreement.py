"""Whether two runs of one cell agree. Other hardware rounds otherwise, so only the findings need be the same."""

from dataclasses import dataclass

from nanbench.bench.records import Record
from nanbench.bench.report.statistics import comparable_errors
from nanbench.bench.report.verdicts import wer_text

_OTHER_HARDWARE = "\nThis hardware rounds otherwise than the record's. docs/publishing.md says how to rule that out."


@dataclass(frozen=True)
class Agreement:
    agrees: bool
    finding: str
    lines: list[list[str]]


def _birth(run: Record) -> str:
    """The operation and the pass in which its non-finite value was born."""
    return f"{run.diagnosis.op or 'state'}, {run.diagnosis.phase}" if run.diagnosis else ""


def _wers_overlap(old: Record, new: Record) -> bool:
    errors = [*comparable_errors([old], [new])[1], *comparable_errors([new], [old])[1]]
    if len(errors) < 2:
        return not (old.readings or new.readings)
    lows, highs = zip(errors[0].interval(), errors[1].interval(), strict=True)
    return max(lows) <= min(highs)


def compare(old: Record, new: Record) -> Agreement:
    columns = [
        [run.hardware, run.outcome, str(run.updates), _birth(run), wer_text([run], [old, new])] for run in (old, new)
    ]
    names = ("hardware", "outcome", "updates", "born in", "WER, %")
    lines = [
        ["", "the record", "this run"],
        *(list(line) for line in zip(names, *columns, strict=True) if any(line[1:])),
    ]
    same = {"outcome": old.outcome == new.outcome, "cause": _birth(old) == _birth(new), "WER": _wers_overlap(old, new)}
    if differing := [name for name, holds in same.items() if not holds]:
        hint = "" if old.hardware == new.hardware else _OTHER_HARDWARE
        return Agreement(False, f"DISAGREES in its {' and '.join(differing)}.{hint}", lines)
    if (old.curves, old.scores, old.updates) == (new.curves, new.scores, new.updates):
        return Agreement(True, "agrees, to every digit of its curves and scores.", lines)
    return Agreement(True, "agrees in outcome and cause, and in WER within the intervals. Its digits differ.", lines)
