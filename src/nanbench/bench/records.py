"""The record: the one small JSON file in which a cell ends."""

import math
import re
from collections import defaultdict
from pathlib import Path
from typing import Any

from nanbench.files import write_json

FORMAT = 1
# Raised whenever a change can alter a cell's numbers. Records of different protocols are never pooled.
PROTOCOL = 1
PRECISIONS = ("fp32", "bf16", "fp16")
# The `reason` of a run that got through training. Stored records hold these very words.
FAILED_IN_EVALUATION = "the held-out loss is not finite"


def write_record(path: Path, measured: dict[str, Any], exact: dict[str, Any]) -> dict[str, Any]:
    record: dict[str, Any] = _storable(measured) | exact
    write_json(path, record)
    return record


def slug_of(text: str) -> str:
    return "-".join(re.findall(r"[a-z\d]+", text.lower().replace("×", "x")))


def published_path(record: dict[str, Any]) -> Path:
    """Under results/records/: HARDWARE/CORPUS/RECIPE/CELL-KEY.json."""
    cell = "{variant}-{precision}-x{stress:g}-seed{seed}-{key}.json".format_map(record)
    hardware = slug_of(record["hardware"])
    return Path(hardware, *(re.sub(r"[^\w.+-]|^\.", "_", part) for part in (record["corpus"], record["recipe"], cell)))


def published_records(folder: Path, hardware: str = "*") -> dict[tuple[str, str], list[Path]]:
    """By corpus and key, which are read from the paths."""
    found = defaultdict(list)
    for path in sorted(folder.glob(f"{hardware}/*/*/*.json")):
        found[path.parents[1].name, path.stem.rpartition("-")[2]].append(path)
    return dict(found)


def _storable(value: Any) -> Any:
    """Strict JSON has no NaN, so it becomes null. Nine digits give an fp32 value back exactly."""
    if isinstance(value, dict):
        return {key: _storable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_storable(item) for item in value]
    if isinstance(value, float):
        return float(f"{value:.9g}") if math.isfinite(value) else None
    return value
