"""A CSV, TSV or JSON Lines file with a row for each utterance."""

import csv
import json
from collections.abc import Iterator
from itertools import chain
from pathlib import Path, PurePosixPath

from nanbench.bench.corpora.clip import Clip, Listing, split_named
from nanbench.bench.corpora.decoding import WHOLE, Span
from nanbench.bench.corpora.media import Files, locate, parse_seconds, span_between
from nanbench.bench.corpora.sources.columns import EXPECTED, meanings, row_split
from nanbench.errors import InputError
from nanbench.files import split_lines

_ENDINGS = (".csv", ".tsv", ".jsonl", ".ndjson", ".json")
_TITLE_LINES = 20  # a spreadsheet may have so many above its header

Rows = Iterator[tuple[int, dict[str, str | None]]]  # a line's number, and its values by meaning


def list_clips(source: Path) -> Listing:
    paths = [source]
    if source.is_dir():
        tables = [path for path in sorted(source.glob("[!.]*")) if path.suffix.lower() in _ENDINGS]
        paths = [path for path in tables if split_named(path.stem)] or tables
    listing = Listing()
    for path in paths:
        lines = split_lines(path)
        opening = next((line.strip() for line in lines if line.strip()), "")
        is_json = "json" in path.suffix.lower() or opening.startswith("{")
        folders, of_file = [path.parent, path.parent / "clips", Path.cwd()], split_named(path.stem)
        for number, row in _json_rows(path, lines) if is_json else _table_rows(path, lines):
            where, sound, text, video = f"{path}, line {number}", row["sound"], row["text"], row.get("video")
            span = _span(row, where)
            stem = str(PurePosixPath((sound or "").replace("\\", "/"))).rpartition(".")[0] or sound
            name = row.get("id") or f"{stem}{'' if span == WHOLE else f'@{span[0]:g}'}"
            split = row_split(row.get("split"), of_file, name, where)
            if not sound:
                listing.skip(where, "no audio for this transcript", split)
            elif text is None:
                listing.skip(locate(sound, folders), "no transcript", split)
            else:
                media = Files(locate(sound, folders), locate(video, folders) if video else None, span=span)
                listing.clips.append(
                    Clip(name, text, split, media, row.get("speaker") or "", path.stem if of_file else "")
                )
    return listing


def _span(row: dict[str, str | None], where: str) -> Span:
    start, end, duration = (
        parse_seconds(value, where) if (value := row.get(name)) else None for name in ("start", "end", "duration")
    )
    if end is None and "start" in row and duration is not None:  # a duration alone only describes the file
        end = (start or 0) + duration
    return span_between(start or 0.0, None if end == -1 else end, where)


def _json_rows(path: Path, lines: list[str]) -> Rows:
    usable = False
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            row = json.loads(line)
        except json.JSONDecodeError as error:
            raise InputError(f"{path}, line {number}: not JSON ({error.msg}). Each line must be one object.") from None
        if not isinstance(row, dict):
            raise InputError(f"{path}, line {number}: each line must be one JSON object.")
        usable |= bool(meanings(row))
        # A row that lacks its sound or its text is listed as such, like one with an empty cell.
        row = ({} if meanings(row) else {"filename": None, "words": None}) | row
        values = {meaning: row[key] for meaning, key in meanings(row).items()}
        if nested := next((meaning for meaning, value in values.items() if isinstance(value, dict | list)), None):
            raise InputError(f"{path}, line {number}: the {nested} must be a plain value.")
        yield number, {meaning: None if value is None else str(value).strip() for meaning, value in values.items()}
    if not usable:
        raise InputError(f"{path}: needs {EXPECTED}.")


def _table_rows(path: Path, lines: list[str]) -> Rows:
    first, delimiter, header = _find_header(path, lines)
    places = {meaning: header.index(column) for meaning, column in meanings(header).items()}
    body = ((number, line.rstrip(" ")) for number, line in enumerate(lines[first + 1 :], first + 2))
    for number, line in body:
        cells = line.split(delimiter)
        # In TSV a quotation mark is most often part of the sentence, and may never be closed.
        if '"' in line and not (delimiter == "\t" and len(cells) == len(header)):
            rest = (f"{text}\n" for _, text in chain([(number, line)], body))
            try:
                cells = next(csv.reader(rest, delimiter=delimiter, skipinitialspace=True, strict=True))
            except csv.Error as error:
                raise InputError(
                    f"{path}, line {number}: not valid CSV ({error}). Look for an unclosed quote."
                ) from None
        cells = [_unquoted(cell) for cell in cells]
        if any(cells[len(header) :]):
            raise InputError(f"{path}, line {number}: more cells than columns. Quote a text that holds {delimiter!r}.")
        row = {meaning: cells[place] if place < len(cells) else None for meaning, place in places.items()}
        # Joined files repeat their header, and a spreadsheet's total has neither a sound nor a text.
        if (row["sound"] or row["text"]) and cells[: len(header)] != header:
            yield number, row


def _unquoted(cell: str) -> str:
    cell = cell.strip()
    return cell[1:-1].replace('""', '"').strip() if len(cell) > 1 and cell[0] == cell[-1] == '"' else cell


def _find_header(path: Path, lines: list[str]) -> tuple[int, str, list[str]]:
    for index, line in enumerate(lines[:_TITLE_LINES]):
        for delimiter in "\t,;|":
            header = [_unquoted(cell) for cell in line.split(delimiter)]
            if meanings(header):
                while not header[-1]:
                    header.pop()
                return index, delimiter, header
    raise InputError(f"{path}: found no header. It needs {EXPECTED}.")
