"""The rows of a CSV, TSV or JSON Lines file, by what its columns mean."""

import csv
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nanbench.errors import InputError
from nanbench.files import parse_json

_TITLE_LINES = 20  # a spreadsheet may have so many above its header
# How pandas, R, Excel and databases write an empty cell.
_MISSING = {"NaN", "nan", "NA", "N/A", "n/a", "#N/A", "<NA>", "NULL", "null", "None", "\\N"}
_NAMES = ("id", "speaker")  # which may well be "NA"

Row = dict[str, str | None]  # by meaning; None where the value is missing


def plain(value: Any) -> str | None:
    """Returns a JSON or Arrow value as text."""
    is_missing = value is None or isinstance(value, bool) or (isinstance(value, float) and not math.isfinite(value))
    return None if is_missing else str(value).strip()


def _unquoted(cell: str) -> str:
    cell = cell.strip()
    if len(cell) > 1 and cell[0] == cell[-1] == '"':
        return cell[1:-1].replace('""', '"').strip()
    return cell


@dataclass(frozen=True)
class Table:
    """This finds a file's header, and then reads its rows by it."""

    path: Path
    lines: list[str]
    meanings: Callable[[Iterable[str]], dict[str, str]]  # from a meaning to the column that has it
    needed: tuple[str, str]
    expected: str  # the same, in words
    is_key: Callable[[str], bool]  # whether a cell can be the first of `needed`, and so marks a row

    @property
    def is_json(self) -> bool:
        opening = next(filter(None, map(str.strip, self.lines)), "")
        return "json" in self.path.suffix.lower() or opening.startswith(("{", "[{")) or opening == "["

    def header(self) -> tuple[int, str, list[str]] | None:
        """Returns its place, its delimiter and its columns."""
        for index, line in enumerate(self.lines[:_TITLE_LINES]):
            for delimiter in "\t,;|":
                columns = [_unquoted(cell) for cell in line.split(delimiter)]
                if self.meanings(columns).keys() >= set(self.needed):
                    while not columns[-1]:
                        columns.pop()
                    return index, delimiter, columns
        return None

    def rows(self) -> Iterator[tuple[str, dict[str, str], Row]]:
        """Gives each with its place in the file, and the names of its columns."""
        if self.is_json:
            return self._json_rows()
        return self._delimited_rows()

    def _json_rows(self) -> Iterator[tuple[str, dict[str, str], Row]]:
        usable = False
        for number, line in enumerate(self.lines, 1):
            if not line.strip():
                continue
            where = f"{self.path}, line {number}"
            if line.lstrip().startswith("[") or not isinstance(values := parse_json(line, where), dict):
                raise InputError(f"{where}: each line must be one JSON object.")
            columns = self.meanings(values)
            usable |= columns.keys() >= set(self.needed)
            nested = next((key for key in columns.values() if isinstance(values[key], dict | list)), None)
            if nested:
                raise InputError(f'{where}: "{nested}" must be a plain value.')
            row = {meaning: plain(values[key]) for meaning, key in columns.items()}
            yield where, columns, dict.fromkeys(self.needed) | row
        if not usable:
            raise InputError(f"{self.path}: needs {self.expected}.")

    def _delimited_rows(self) -> Iterator[tuple[str, dict[str, str], Row]]:
        found = self.header()
        if not found:
            raise InputError(f"{self.path}: found no header. It needs {self.expected}.")
        index, delimiter, header = found
        columns = self.meanings(header)
        places = {meaning: header.index(column) for meaning, column in columns.items()}
        index += 1
        while index < len(self.lines):
            where = f"{self.path}, line {index + 1}"
            cells, taken = self._cells(index, delimiter, len(header), places[self.needed[0]], where)
            cells = [_unquoted(cell) for cell in cells]
            index = index + taken
            if any(cells[len(header) :]):
                raise InputError(f"{where}: more cells than columns. Quote a text that holds {delimiter!r}.")
            row: Row = dict.fromkeys(places)
            for meaning, place in places.items():
                if place < len(cells) and (cells[place] not in _MISSING or meaning in _NAMES):
                    row[meaning] = cells[place]
            # Joined files repeat their header, and a spreadsheet's total has neither of the needed cells.
            if any(map(row.get, self.needed)) and cells[: len(header)] != header:
                yield where, columns, row

    def _cells(self, index: int, delimiter: str, width: int, key: int, where: str) -> tuple[list[str], int]:
        """Returns the cells of the row that starts at this line, and how many lines it takes."""
        line = self.lines[index].rstrip(" ")
        literal = line.split(delimiter)
        # In TSV a quotation mark is most often part of the sentence, and may never be closed.
        if '"' not in line or (delimiter == "\t" and len(literal) == width):
            return literal, 1
        rest = (f"{self.lines[at].rstrip(' ')}\n" for at in range(index, len(self.lines)))
        reader = csv.reader(rest, delimiter=delimiter, skipinitialspace=True, strict=True)
        try:
            cells = next(reader)
            spanned = [text.split(delimiter) for text in self.lines[index : index + reader.line_num]]
            if sum(len(some) > max(key, 1) and self.is_key(_unquoted(some[key])) for some in spanned) < 2:
                return cells, reader.line_num
            problem = f"a quotation runs on to line {index + reader.line_num}, over what look like other rows"
        except csv.Error as error:
            problem = f"not valid CSV ({error})"
        if delimiter == "\t" and len(literal) < width:
            return literal, 1
        raise InputError(f"{where}: {problem}. Look for an unclosed quote.")
