"""The text of a log, as a killed job, a requeued one or logrotate left it."""

import json
import re
import unicodedata
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path

from nanbench.errors import InputError
from nanbench.explain.events import NUMBER
from nanbench.files import without_colours

MAX_LOG_BYTES = 200 * 2**20
LONGEST_LINE = 4000
_ONE_TERM = re.compile(rf"[\s|>*-]*\"?([A-Za-z][\w/. -]*?)\"? *[:=] *{NUMBER}(?: +\(.*\))?,?\s*")
_LOOKED_AT = 5000  # lines, for blocks
Line = tuple[int, str]


def _too_large(path: Path) -> InputError:
    limit = MAX_LOG_BYTES >> 20
    return InputError(f"{path}: larger than the limit of {limit} MB for a log. Give its end: tail -n 100000")


def text_of(path: Path) -> str:
    if path.stat().st_size > MAX_LOG_BYTES:
        raise _too_large(path)
    data = path.read_bytes()
    if data.startswith(b"\x1f\x8b"):
        data = _unzipped(data, path)
    text = data.decode(json.detect_encoding(data.lstrip(b"\0")), errors="replace")
    return unicodedata.normalize("NFKC", without_colours(text)).replace("\0", "").replace("\ufeff", "")


def _unzipped(data: bytes, path: Path) -> bytes:
    """Unlike gzip's own reader, this keeps what comes before the place where a file was cut off."""
    parts: list[bytes] = []
    while data.startswith(b"\x1f\x8b"):
        stream = zlib.decompressobj(wbits=31)
        try:
            parts.append(stream.decompress(data, MAX_LOG_BYTES + 1))
        except zlib.error as error:
            raise InputError(f"{path}: a damaged gzip file ({error}).") from None
        if sum(map(len, parts)) > MAX_LOG_BYTES:
            raise _too_large(path)
        data = stream.unused_data
    return b"".join(parts)


def numbered(lines: list[str]) -> Iterator[Line]:
    """A progress bar's redrawings all have the number of their line. A record of several lines becomes one."""
    parts = ((number, part[:LONGEST_LINE]) for number, line in enumerate(lines, 1) for part in line.split("\r"))
    ends = (*lines[:_LOOKED_AT], *lines[-_LOOKED_AT:])
    has_blocks = any("oss" in line and _ONE_TERM.fullmatch(line[:LONGEST_LINE]) for line in ends)
    return _with_blocks_joined(parts) if has_blocks else parts


def _with_blocks_joined(lines: Iterable[Line]) -> Iterator[Line]:
    """A line with a single term belongs to the record above it, unless that has such a term already."""
    number = 0
    text = ""
    names: set[str] = set()
    for own_number, line in lines:
        term = _ONE_TERM.fullmatch(line)
        if term and term[1] not in names and len(text) < LONGEST_LINE:
            text += f" | {term[1]}: {term[2]}"
            names.add(term[1])
        elif line.strip():
            yield number, text
            number = own_number
            text = line
            names = {term[1]} if term else set()
    yield number, text
