"""A log that is a table, such as Lightning's metrics.csv. An empty field is a NaN, or else was not logged."""

import csv
import math
import re
from itertools import islice

from nanbench.explain.events import NUMBER
from nanbench.explain.shapes import Role, role_of
from nanbench.explain.terms import Record, normal

_LINES_ABOVE = 10  # the header, at most
_NEARLY_ALWAYS = 2 / 3  # a loss that is logged in every other row has less
_PLACES = (Role.EPOCH, Role.STEP)
_number = re.compile(NUMBER).fullmatch


def table_records(lines: list[str]) -> list[Record] | None:
    """It is None if the lines are no table."""
    for number, header in enumerate(islice(lines, _LINES_ABOVE)):
        delimiter = max(",;\t|", key=header.count)
        names = [name.strip() for name in next(csv.reader([header], delimiter=delimiter), [])]
        are_names = all(
            re.fullmatch(r"[A-Za-z_][\w/.() -]*|", name) and not re.search(r" [\d.]", name) for name in names
        )
        if len(names) > 1 and are_names and any("loss" in name.lower() for name in names):
            rows = enumerate(csv.reader(islice(lines, number + 1, None), delimiter=delimiter), number + 2)
            columns = list(map(normal, names))
            records = [Record(line, _values(columns, row)) for line, row in rows if len(row) >= len(columns) - 1]
            records = [record for record in records if record.terms]
            if records:
                return _with_lost_values(records, columns)
    return None


def _values(columns: list[str], row: list[str]) -> dict[str, float]:
    fields = ((name, _number(field.strip().replace(",", "."))) for name, field in zip(columns, row, strict=False))
    return {name: float(found[1]) for name, found in fields if name and found}


def _with_lost_values(records: list[Record], columns: list[str]) -> list[Record]:
    """A loss is NaN in the rows after its last value, if they are of a kind that nearly always had one."""
    kinds = [frozenset(record.terms) for record in records]
    for name in (name for name in columns if role_of(name) is Role.LOSS):
        last = max((place for place, kind in enumerate(kinds) if name in kind), default=None)
        if last is None:
            continue
        company = frozenset.intersection(*(_steady(kind) for kind in set(kinds) if name in kind))
        is_due = {kind: company <= kind and (bool(company) or name in kind or _is_bare(kind)) for kind in set(kinds)}
        earlier = [name in kind for kind in kinds[: last + 1] if is_due[kind]]
        if sum(earlier) < _NEARLY_ALWAYS * len(earlier):
            continue
        for record, kind in zip(records[last + 1 :], kinds[last + 1 :], strict=True):
            if is_due[kind]:
                record.terms[name] = math.nan
    return records


def _steady(kind: frozenset[str]) -> frozenset[str]:
    """Gives the fields that would still be there if the run turned NaN."""
    return frozenset(name for name in kind if role_of(name) not in (*_PLACES, Role.LOSS, Role.NORM))


def _is_bare(kind: frozenset[str]) -> bool:
    return all(role_of(name) in _PLACES for name in kind)
