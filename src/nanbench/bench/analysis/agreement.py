"""Whether two runs of one cell agree. Other hardware rounds otherwise, so only the findings need be the same."""

from dataclasses import dataclass

from nanbench.bench.analysis.statistics import comparable_errors
from nanbench.bench.corpora.catalogue import REENCODED_GRID
from nanbench.bench.corpora.store import Corpus
from nanbench.bench.records import Record
from nanbench.errors import InputError

_CODEC_SLACK = 0.2  # seconds that an encoder may add to a clip
_OTHER_HARDWARE = "\nThis hardware rounds otherwise than the record's. docs/tables.md says what to expect."


@dataclass(frozen=True)
class Agreement:
    agrees: bool
    finding: str
    lines: list[list[str]]


def _origin(run: Record) -> str:
    """The operation and the pass in which its non-finite value first appeared."""
    return f"{run.diagnosis.op or 'state'}, {run.diagnosis.phase}" if run.diagnosis else ""


def _wers_overlap(old: Record, new: Record) -> bool:
    errors = [*comparable_errors([old], [new]).values(), *comparable_errors([new], [old]).values()]
    if len(errors) < 2:
        return not (old.readings or new.readings)
    lows, highs = zip(errors[0].interval(), errors[1].interval(), strict=True)
    return max(lows) <= min(highs)


def _wer_text(run: Record, beside: list[Record]) -> str:
    errors = comparable_errors([run], beside).values()
    return "".join("{:.1f} ({:.1f}–{:.1f})".format(each.wer or 0, *each.interval()) for each in errors)


def compare(old: Record, new: Record) -> Agreement:
    columns = [
        [run.hardware, run.outcome, str(run.updates), _origin(run), _wer_text(run, [old, new])] for run in (old, new)
    ]
    names = ("hardware", "outcome", "updates", "first appears in", "WER, %")
    lines = [
        ["", "the record", "this run"],
        *(list(line) for line in zip(names, *columns, strict=True) if any(line[1:])),
    ]
    same = {
        "outcome": old.outcome == new.outcome,
        "cause": _origin(old) == _origin(new),
        "WER": _wers_overlap(old, new),
    }
    if differing := [name for name, holds in same.items() if not holds]:
        hint = "" if old.hardware == new.hardware else _OTHER_HARDWARE
        return Agreement(False, f"DISAGREES in its {' and '.join(differing)}.{hint}", lines)
    if old.repeats(new):
        return Agreement(True, "agrees, to every digit of its curves and scores.", lines)
    return Agreement(True, "agrees in outcome and cause, and in WER within the intervals. Its digits differ.", lines)


def encoding_note(record: Record, corpus: Corpus) -> str:
    """Empty for the record's very data. Refuses what is not another encoding of it."""
    if corpus.summary["fingerprint"] == record.data.fingerprint:
        return ""
    transcripts = record.data.transcripts or dict([REENCODED_GRID]).get(record.data.fingerprint)
    sizes = [(size, corpus.summary["splits"][name]) for name, size in record.data.splits if size]
    alike = all(
        size.utterances == here["utterances"] and abs(size.seconds - here["seconds"]) <= _CODEC_SLACK * size.utterances
        for size, here in sizes
    )
    if not (
        alike and (transcripts == corpus.transcripts if transcripts else record.corpus == corpus.summary["corpus"])
    ):
        train = record.data.splits.train.utterances
        raise InputError(
            f"{corpus.folder}: not the data of this record, which is {record.corpus} with {train} training utterances. "
            "Another encoding will do, but only of the same ids, splits and transcripts."
        )
    same = (
        "the same utterances and transcripts" if transcripts else "as many utterances, as long (the record names none)"
    )
    return f"This run used another encoding: {same}, with other samples. Only outcomes and intervals can agree."
