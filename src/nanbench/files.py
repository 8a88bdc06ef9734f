"""Writing files so that a kill leaves no half of one, and reading text as people save it."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from nanbench.errors import InputError

MAX_TEXT_BYTES = 512 * 2**20
MAX_LINES = 2_000_000
MAX_NESTING = 32


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yields a temporary path, which replaces `path` once the block has ended well."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.partial")
    try:
        yield partial
        with partial.open("rb+") as written:
            os.fsync(written.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with atomic(path) as partial:
        partial.write_text(text, encoding="utf-8", errors="backslashreplace", newline="")


def write_json(path: Path, value: Any) -> None:
    """Writes strict JSON with a line for each top-level key: small, and readable in a diff."""
    lines = [f" {json.dumps(key)}: {json.dumps(item, allow_nan=False)}" for key, item in value.items()]
    write_text(path, "{\n" + ",\n".join(lines) + "\n}\n")


def without_colours(text: str) -> str:
    """Text that was copied from a terminal or a log may carry its colour codes."""
    return re.sub(r"\x1b\[[\d;]*m", "", text)


def read_text(path: Path) -> str:
    """Reads uTF-8 or UTF-16, with every line end as a newline."""
    try:
        if path.stat().st_size > MAX_TEXT_BYTES:
            raise InputError(f"{path}: larger than the limit of {MAX_TEXT_BYTES >> 20} MB for a text file.")
        data = path.read_bytes()
    except OSError as error:
        raise InputError(f"{path}: cannot be read ({error.strerror}).") from None
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, line {line}: not UTF-8 text. Save the file as UTF-8.") from None
    if "\0" in text:
        raise InputError(f"{path}: not UTF-8 text (it holds zero bytes). Save the file as UTF-8.")
    text = without_colours(text)
    # Files joined with `cat` carry byte order marks in the middle, and old DOS tools end with Ctrl-Z.
    return re.sub(r"\r+\n|\r", "\n", text.replace("\ufeff", "").rstrip("\x1a"))


def split_lines(path: Path) -> list[str]:
    text = read_text(path)
    if text.count("\n") > MAX_LINES:
        raise InputError(f"{path}: more than the limit of {MAX_LINES:,} lines.")
    return text.split("\n")


def read_lines(path: Path) -> Iterator[tuple[int, str]]:
    """Gives the lines that are not blank, stripped, each with its number."""
    for number, line in enumerate(split_lines(path), 1):
        stripped = line.strip()
        if stripped:
            yield number, stripped


def read_keyed(path: Path) -> dict[str, str]:
    """Reads a Kaldi-style table: a key, white space, and the rest of the line, which may be empty."""
    table: dict[str, str] = {}
    for number, line in read_lines(path):
        key, value = [*line.split(None, 1), ""][:2]
        if table.setdefault(key, value).split() != value.split():
            raise InputError(f'{path}, line {number}: "{key}" appears twice, with different values.')
    return table


def _require_shallow(value: Any, where: object) -> None:
    level = [value]
    for _ in range(MAX_NESTING + 1):
        groups = [item for item in level if isinstance(item, dict | list)]
        if not groups:
            return
        level = [item for group in groups for item in (group.values() if isinstance(group, dict) else group)]
    raise too_deep(where)


def too_deep(where: object) -> InputError:
    return InputError(f"{where}: nested deeper than the limit of {MAX_NESTING} levels, or holds itself.")


def parse_json(text: str, where: object) -> Any:
    try:
        value = json.loads(text)
    except json.JSONDecodeError as error:
        line = f", line {error.lineno}" if ", line " not in str(where) else ""
        raise InputError(f"{where}{line}: damaged JSON ({error.msg}).") from None
    except RecursionError:
        raise too_deep(where) from None
    except ValueError:
        raise InputError(f"{where}: damaged JSON (a number has too many digits).") from None
    _require_shallow(value, where)
    return value


def read_json(path: Path) -> dict[str, Any]:
    value = parse_json(read_text(path), path)
    if not isinstance(value, dict):
        raise InputError(f"{path}: expected a JSON object.")
    return value


def require_format(path: object, stored: dict[str, Any], newest: int) -> None:
    version = stored.get("format")
    if not isinstance(version, int):
        raise InputError(f'{path}: not written by nanbench (it has no "format" number).')
    if version > newest:
        raise InputError(f"{path}: format {version} is newer than this nanbench reads ({newest}). Upgrade nanbench.")
