"""The named numbers of a record, in whatever form a log writes them."""

import json
import math
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from nanbench.explain.events import NUMBER

_NAME = r"[A-Za-z][\w/.-]*"
_TERM = re.compile(rf"""(?<![\w/.-])(?:([A-Za-z]+) +)?({_NAME})["'\])]?(?: *[=:,] *|[ \t]+){NUMBER}""")
_SECOND_NUMBER = re.compile(rf" +{NUMBER}")
_QUALIFIERS = re.compile(
    r"(train\w*|val\w*|eval\w*|dev|test\w*|min|total|global|loss|grad\w*|learning)$", re.IGNORECASE
)
_HEADING = re.compile(r"\b(?:(train)|val|eval|dev\b|test)", re.IGNORECASE)
_PROGRESS = re.compile(r"(\d+)/(?:\d+|\?)\s*[\[\]]|\[\s*(\d+)\]")


class Record(NamedTuple):
    """This is one entry of a log: a line, a block of lines, a row of a table, or a step of an event file."""

    line: int
    terms: dict[str, float]  # by a name in lower case, with `_` between its words


def normal(name: str) -> str:
    return re.sub(r"[\W_]+", "_", name.lower()).strip("_")


def terms_of(text: str) -> dict[str, float]:
    """Of two terms with one name, the first counts. A word such as "valid" holds for the terms after it."""
    if text.lstrip().startswith("{") and (terms := _of_json(text)):
        return terms
    terms = {}
    is_held_out = False
    end = 0
    for found in _TERM.finditer(text):
        for heading in _HEADING.finditer(text, end, found.start(2)):
            is_held_out = not heading[1]
        is_record = "best " in text[max(end, found.start(2) - 24) : found.start(2)].lower()
        end = found.end()
        name = normal(f"{found[1]} {found[2]}" if found[1] and _QUALIFIERS.match(found[1]) else found[2])
        name = f"best_{name}" if is_record else name
        value = float(found[3])
        if "loss" in name and found[3].isdigit() and (second := _SECOND_NUMBER.match(text, end)):
            terms.setdefault("step", value)
            value = float(second[1])
        is_marked = _HEADING.match(name) or not re.search("loss|wer|cer", name)
        terms.setdefault(f"val_{name}" if is_held_out and not is_marked else name, value)
    progress = _PROGRESS.search(text)
    if progress:
        terms.setdefault("progress", float(progress[1] or progress[2]))
    return terms


def _of_json(text: str) -> dict[str, float]:
    try:
        return dict(_leaves(json.JSONDecoder().raw_decode(re.sub(r",\s*}", "}", text.strip()))[0], ""))
    except (ValueError, RecursionError):
        return {}


def _leaves(value: Any, name: str) -> Iterator[tuple[str, float]]:
    """JSON has no NaN, so its writers put null or a word in its place."""
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _leaves(item, f"{name} {key}")
    elif value is None:
        yield normal(name), math.nan
    elif isinstance(value, int | float | str) and (number := re.fullmatch(NUMBER, str(value))):
        yield normal(name), float(number[1])
