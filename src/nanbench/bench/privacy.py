"""What is measured gets published, so it names no folder of the machine that measured it."""

import os
import re
from pathlib import Path, PurePath
from typing import Any

from nanbench.bench.home import PACKAGE

_FOLDERS = re.compile(r"(?<![\w./:~])(?:~\w*|\.\.?)?/(?:[^/\s:\"']+/)+(?=[^/\s])")


def _without_folders(value: Any) -> Any:
    """Each path in it becomes its last name."""
    if isinstance(value, dict):
        return {key: _without_folders(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_without_folders, value))
    if not isinstance(value, str) or "/" not in value:
        return value
    path, colon, rest = value.partition(":")
    if path.startswith(("/", "~", "./", "../")) or os.path.exists(path):  # noqa: PTH110 (this takes any text)
        return PurePath(path).name + colon + rest
    return _FOLDERS.sub("", value)


def _location(location: str) -> str:
    """Shortens a FILE:LINE. A library's own folders stay, and so does the recipe's."""
    path = Path(location).absolute()
    if path.is_relative_to(PACKAGE):
        return str(path.relative_to(PACKAGE.parent))
    if re.match(r"(nanbench|torch|espnet2?|transformers)/", location):
        return location
    found = re.search(r"(?<=-packages/).*|(recipes/[^/]+|remedies)/[^/]+$", location)
    return found[0] if found else path.name


def public(stored: dict[str, Any]) -> dict[str, Any]:
    """Returns a record, a speed or any other measurement, as it may be shown to anyone."""
    values = stored | {
        key: _without_folders(stored[key]) for key in ("overrides", "config", "diagnosis", "model") if key in stored
    }
    location = (stored.get("diagnosis") or {}).get("location")
    if location:
        values["diagnosis"]["location"] = _location(location)
    return values
