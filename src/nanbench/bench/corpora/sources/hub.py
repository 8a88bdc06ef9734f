"""Any data set that `datasets` can load. Its sound stays undecoded, as decoding there needs a system FFmpeg."""

import io
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa
import soundfile

from nanbench.bench.corpora.clip import SAMPLE_RATE, Clip, Listing, Signals, UnusableError, split_named
from nanbench.bench.corpora.containers import WHOLE, Span
from nanbench.bench.corpora.decoding import SLACK_SECONDS, read_sound
from nanbench.bench.corpora.media import locate
from nanbench.bench.corpora.sources.columns import EXPECTED, meanings, row_span, row_split
from nanbench.bench.corpora.tables import plain
from nanbench.errors import InputError

_TIMES = ("start", "end", "duration")


@dataclass(frozen=True, slots=True)
class ArrowCell:
    """This is a sound in one of the memory-mapped files that `datasets` keeps."""

    file: str  # as the user knows it
    arrow: str
    row: int
    column: str
    folder: Path  # where a relative path starts
    span: Span = WHOLE

    def load(self) -> Signals:
        # Mapped afresh each time, so that the pages of earlier clips do not pile up.
        with pa.memory_map(self.arrow) as mapped:
            value = pa.ipc.open_stream(mapped).read_all()[self.column][self.row].as_py()
        if isinstance(value, dict) and value.get("array") is not None and value.get("sampling_rate"):
            wave = io.BytesIO()
            soundfile.write(wave, value["array"], value["sampling_rate"], "FLOAT", format="WAV")
            value = wave.getvalue()
        elif isinstance(value, dict):
            value = value.get("bytes") or value.get("path")
        if not isinstance(value, bytes | str):
            raise UnusableError("no audio for this transcript")
        source = value if isinstance(value, bytes) else locate(value, [self.folder])
        if self.span == WHOLE:
            return Signals(read_sound(source))
        # Many data sets hold the segment itself, and their times only say where it was cut from.
        start, end = self.span
        with suppress(UnusableError):
            whole = read_sound(source)
            seconds = len(whole) / SAMPLE_RATE
            if end is None or seconds <= end - start + SLACK_SECONDS or seconds < end - SLACK_SECONDS:
                return Signals(whole)
        return Signals(read_sound(source, self.span))


def load(about: object, *arguments: Any, **options: Any) -> Any:
    import datasets

    try:
        return datasets.load_dataset(*arguments, **options)
    except Exception as error:  # it raises many kinds, for the network, the name and the files alike
        reason = " ".join(str(error.__cause__ or error).split())
        raise InputError(f"{about}: datasets cannot load it ({reason[:400]}).") from None


def list_rows(data: Any, about: str, part: str, folder: Path, listing: Listing) -> None:
    """`part` is the name of the split or file, such as test.clean."""
    columns = meanings(data.column_names)
    if not columns.keys() >= {"sound", "text"}:
        raise InputError(f"{about}: needs {EXPECTED}, but has {', '.join(data.column_names)}.")
    wanted = {
        meaning: columns[meaning] for meaning in ("id", "text", "split", "speaker", *_TIMES) if meaning in columns
    }
    number = 0
    of_file = split_named(part)
    for arrow in (entry["filename"] for entry in data.cache_files):
        with pa.memory_map(arrow) as mapped:
            rows = (
                pa.ipc.open_stream(mapped)
                .read_all()
                .select(list(wanted.values()))
                .rename_columns(list(wanted))
                .to_pylist()
            )
        for place, values in enumerate(rows):
            row = {meaning: plain(value) for meaning, value in values.items()}
            times = {name: row[name] for name in _TIMES if isinstance(values.get(name), int | float)}
            number += 1
            where = f"{about}, row {number}"
            name = f"{part}/{number:08}" if row.get("id") is None else str(row["id"])
            split = row_split(row.get("split"), of_file, name, where)
            if row["text"] is None:
                listing.skip(where, "no transcript", split)
                continue
            media = ArrowCell(where, arrow, place, columns["sound"], folder, row_span(times, columns, where))
            subset = part.split("/")[0] if of_file else ""
            listing.clips.append(Clip(name, row["text"], split, media, row.get("speaker") or "", subset))


def list_clips(source: str) -> Listing:
    name, _, configuration = source.partition(":")
    listing = Listing()
    for split, data in load(source, name, configuration or None).items():
        list_rows(data, f"{source}, split {split}", split, Path(name), listing)
    return listing
