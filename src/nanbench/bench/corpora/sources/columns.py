"""What a table's columns mean, by the names that the field's tools give them."""

import functools
import re
from collections.abc import Iterable

from nanbench.bench.corpora.clip import split_by_hash, split_named
from nanbench.bench.corpora.containers import Span
from nanbench.bench.corpora.media import parse_seconds, span_between
from nanbench.bench.corpora.tables import Row
from nanbench.errors import InputError

# The first name that a table has wins.
_NAMES = {
    "sound": (
        "audio",
        "sound",
        "audio_filepath",
        "audio_path",
        "audio_file",
        "wav",
        "wav_filename",
        "speech",
        "path",
        "file",
        "file_name",
        "filename",
    ),
    "text": ("text", "transcript", "transcription", "sentence", "normalized_text", "wrd", "words"),
    "id": ("id", "utt_id", "utterance_id", "key"),
    "split": ("split",),
    "speaker": ("speaker", "speaker_id", "spk_id", "client_id"),
    "video": ("video", "video_path", "video_filepath"),
}
EXPECTED = 'a sound column, such as "audio" or "path", and a text column, such as "text" or "sentence"'

_TIMES = {
    "start": ("start", "begin", "beg", "onset", "tmin", "xmin", "from", "offset"),
    "end": ("end", "stop", "finish", "tmax", "xmax", "to"),
    "duration": ("duration", "dur"),
}
_IDLE_WORDS = {"time", "timestamp", "ts", "t", "in", "at", "segment", "seg", "utterance", "utt", "clip", "audio"}
_UNITS = dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1.0) | dict.fromkeys(
    ("ms", "msec", "millis", "milliseconds"), 1e-3
)
_FAR_TOO_LONG = 1000  # times the stated duration: such an end counts samples


def plain_name(column: str) -> str:
    return re.sub(r"[\s-]+", "_", column.strip().lower())


def _words(column: str) -> set[str]:
    return set(re.findall("[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z]|time)", " ", column).lower()))


def meanings(columns: Iterable[str]) -> dict[str, str]:
    """Maps each meaning to the column that has it."""
    return _meanings(tuple(columns))


@functools.lru_cache(maxsize=64)  # JSON Lines have their names in every row
def _meanings(columns: tuple[str, ...]) -> dict[str, str]:
    plain = {plain_name(column): column for column in columns}
    found = {meaning: plain[name] for meaning, names in _NAMES.items() for name in reversed(names) if name in plain}
    others = [column for column in columns if column not in found.values()]
    stems = {" ".join(_words(column) - _IDLE_WORDS - _UNITS.keys()): column for column in reversed(others)}
    times = {meaning: stems[name] for meaning, names in _TIMES.items() for name in reversed(names) if name in stems}
    if {"onset", "offset"} <= stems.keys():
        times.setdefault("end", stems["offset"])
    if "start" not in times and "end" not in times:
        # Such as start_sample with end_sample, which `row_span` refuses by name.
        sides = [[column for column in others if _words(column) & set(_TIMES[side][:2])] for side in ("start", "end")]
        counted = [column for column in sides[0] if _words(column) & {"sample", "samples", "frame", "frames"}]
        times |= {"unknown time": sides[0][0]} if all(sides) or counted else {}
    return found | times


def row_span(row: Row, columns: dict[str, str], where: str) -> Span:
    if row.get("unknown time"):
        raise InputError(
            f'{where}: "{columns["unknown time"]}" seems to start a segment, in a unit that is not known. '
            'Give "start" and "end" in seconds, or rename the column.'
        )
    start, end, duration = (_seconds(row.get(name), columns.get(name, ""), where) for name in _TIMES)
    if end not in (None, -1) and row.get("start", "") is None:
        raise InputError(f'{where}: "{columns["start"]}" is missing, though the segment has an end.')
    if duration and end and end - (start or 0) > _FAR_TOO_LONG * duration:  # as in SpeechBrain's manifests
        if start:
            raise InputError(f'{where}: "{columns["start"]}" and "{columns["end"]}" count samples. Give seconds.')
        end = None
    if end is None and "start" in row and duration is not None:  # a duration alone only describes the file
        end = (start or 0) + duration
    return span_between(start or 0.0, None if end == -1 else end, where)


def _seconds(value: str | None, column: str, where: str) -> float | None:
    if not value or (plain_name(column) in ("from", "to") and not value[0].isdigit()):  # these may name languages
        return None
    unit = next((_UNITS[word] for word in _words(column) if word in _UNITS), 1)
    return parse_seconds(value, f'{where}, "{column}"') * unit


def row_split(stated: str | None, of_file: str | None, name: str, where: str) -> str:
    """Decides by the row's own word, else by its file's name, else by a hash of its id."""
    if stated and not split_named(stated):
        raise InputError(f'{where}: the split "{stated}" is none of train, validation (or dev) and test.')
    return split_named(stated or "") or of_file or split_by_hash(name)
