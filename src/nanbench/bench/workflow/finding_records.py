"""From a key in a table to its record."""

import re
from pathlib import Path

from nanbench.bench.home import RESULTS
from nanbench.bench.records import RECORD_FILE, Record, slug_of
from nanbench.errors import InputError

_KEY = re.compile(r"[0-9a-f]{10}")


def find_record(given: str, out: Path, hardware: str) -> Path:
    """Takes a path, or a key. A key is looked for among the published runs, and then among those under `out`."""
    path = Path(given)
    if path.exists():
        return path / RECORD_FILE if path.is_dir() else path
    key = given.strip().lower()
    if not _KEY.fullmatch(key):
        raise InputError(f"{given}: is neither a record's path nor a key. A key has 10 characters, as in main.csv.")
    published = sorted(RESULTS.glob(f"records/*/*/*/*-{key}.json"))
    same_hardware = [each for each in published if each.parents[2].name == slug_of(hardware)]
    found = same_hardware or published
    found = found or [each for each in sorted(out.glob(f"cells/*/*/*/{RECORD_FILE}")) if Record.read(each).key == key]
    if not found:
        raise InputError(f"No record has the key {key}, among the published runs or under {out}/cells.")
    if len({Record.read(each).data.identity for each in found}) > 1:
        raise InputError("\n  ".join([f"The key {key} has runs on different data. Give one path:", *map(str, found)]))
    return found[0]


def published_beside(record: Record) -> list[Record]:
    """Gives the published runs of the same system, which stand in the tables with it."""
    folders = record.published_path.parts[1:3]
    return [Record.read(path) for path in sorted(RESULTS.glob("records/*/*/*/*.json")) if path.parts[-3:-1] == folders]
