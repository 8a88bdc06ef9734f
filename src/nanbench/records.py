"""The record: the one small JSON file in which a cell ends."""

import math
from pathlib import Path
from typing import Any

from nanbench.files import write_json

FORMAT = 1
# Raised whenever a change can alter a cell's numbers. Records of different protocols are never pooled.
PROTOCOL = 1
PRECISIONS = ("fp32", "bf16", "fp16")


def write_record(path: Path, measured: dict[str, Any], exact: dict[str, Any]) -> dict[str, Any]:
    record: dict[str, Any] = _storable(measured) | exact
    write_json(path, record)
    return record


def _storable(value: Any) -> Any:
    """Strict JSON has no NaN, so it becomes null. Nine digits give an fp32 value back exactly."""
    if isinstance(value, dict):
        return {key: _storable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_storable(item) for item in value]
    if isinstance(value, float):
        return float(f"{value:.9g}") if math.isfinite(value) else None
    return value
