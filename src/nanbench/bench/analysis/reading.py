"""Finding records, and refusing any that is damaged."""

import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from nanbench.bench.analysis.grouping import distinct_runs, grouped
from nanbench.bench.analysis.memory import MEMORY_FILE, Memory
from nanbench.bench.analysis.outcomes import judged
from nanbench.bench.analysis.speed import SPEED_FILE, Speed
from nanbench.bench.home import RESULTS
from nanbench.bench.records import Record, Stored
from nanbench.errors import InputError

# What else nanbench writes as JSON, which a search for records passes over.
_NOT_RECORDS = {
    f"{name}.json"
    for name in (
        "summary",
        "skipped",
        "state",
        "dataset_info",
        "dataset_dict",
        "incident",
        "index",
        "pretrained",
        "speed",
        "memory",
        "gpu-checks",
        "findings",
        "benchmark",
    )
}


def _files(places: Iterable[Path]) -> Iterator[Path]:
    for place in places:
        if not place.is_dir():
            yield from [] if place.name in (SPEED_FILE, MEMORY_FILE) else [place]
            continue
        for path in sorted(place.rglob("*.json")):
            hidden = any(part.startswith(".") for part in path.parts[len(place.parts) :])
            if not (hidden or path.name in _NOT_RECORDS or path.name.startswith("shard-")):
                yield path


def _read[T: Stored](kind: type[T], path: Path) -> T:
    return kind.read(path).model_copy(update={"is_quoted": path.resolve().is_relative_to(RESULTS)})


def _for_tables(path: Path) -> Record:
    record = _read(Record, path)
    if not (record.on_cpu or "gpu" in record.model_fields_set):  # its convolutions could use TF32: other arithmetic
        return record.model_copy(update={"hardware": f"{record.hardware}, with torch's default shortcuts"})
    return record


def read_records(places: list[Path]) -> list[Record]:
    records = {}
    damaged = []
    for path in _files(places):
        try:
            records[path] = _for_tables(path)
        except InputError as error:
            damaged.append(str(error))
    if damaged:
        raise InputError("\n  ".join([f"{len(damaged)} record(s) cannot be read, so no table was written:", *damaged]))
    for paths in grouped(records, lambda path: _cell_of(records[path])).values():
        if len(distinct_runs([records[path] for path in paths])) > 1:
            runs = ", ".join(f"{path} ({records[path].outcome})" for path in paths)
            print(f"nanbench: these runs of one cell differ, so each has its own row: {runs}", file=sys.stderr)
    return judged(list(records.values()))


def _cell_of(record: Record) -> tuple[str, ...]:
    return record.hardware, record.corpus, record.data.identity, record.key


def _read_all[T: Stored](kind: type[T], name: str, places: list[Path]) -> list[T]:
    paths = []
    for place in places:
        paths += sorted(place.rglob(name)) if place.is_dir() else [place]
    return [_read(kind, path) for path in paths if path.name == name]


@dataclass(frozen=True)
class Measured:
    """This is all that a report is made from."""

    records: list[Record]
    speeds: list[Speed]
    memories: list[Memory]

    @classmethod
    def read(cls, places: list[Path]) -> "Measured":
        return cls(read_records(places), _read_all(Speed, SPEED_FILE, places), _read_all(Memory, MEMORY_FILE, places))

    def as_own(self) -> "Measured":
        """The published pages quote nobody: these files are their own."""
        return Measured(_as_own(self.records), _as_own(self.speeds), _as_own(self.memories))


def _as_own[T: Stored](files: list[T]) -> list[T]:
    return [each.model_copy(update={"is_quoted": False}) for each in files]
