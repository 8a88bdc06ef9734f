"""The user's own Python: loading a file of it, and a digest that tells when it has changed."""

import ast
import functools
import hashlib
import importlib.util
import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import ModuleType

from nanbench.bench.home import PACKAGE
from nanbench.errors import InputError


def syntax_of(path: Path) -> ast.Module:
    try:
        return ast.parse(path.read_bytes(), path)
    except OSError as error:
        raise InputError(f"{path}: cannot be read ({error.strerror}).") from None
    except SyntaxError as error:
        raise InputError(f"{path}, line {error.lineno}: not valid Python ({error.msg}).") from None


def load_python(path: Path) -> ModuleType:
    return _loaded(path, ast.unparse(syntax_of(path)))


@functools.cache
def _loaded(path: Path, _source: str) -> ModuleType:
    if not (
        (spec := importlib.util.spec_from_file_location(f"nanbench_{path.parent.name}_{path.stem}", path))
        and spec.loader
    ):
        raise InputError(f"{path}: not a Python file.")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    exec(compile(syntax_of(path), path, "exec"), vars(module))  # a cached .pyc is judged by its date
    return module


def _imported(path: Path, tree: ast.Module, roots: Sequence[Path]) -> Iterator[Path]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            names, starts = [each.name for each in node.names], roots
        elif isinstance(node, ast.ImportFrom):
            names = [f"{node.module or ''}.{each.name}" for each in node.names]
            starts = path.parents[node.level - 1 : node.level] if node.level else roots
        else:
            continue
        for parts in (name.strip(".").split(".") for name in names):
            for place in (start.joinpath(*parts[: end + 1]) for start in starts for end in range(len(parts))):
                yield from filter(Path.is_file, (place.with_suffix(".py"), place / "__init__.py"))


def _sources(entry: Path) -> Iterator[str]:
    """Of a file and of all that it imports from beside it or from PYTHONPATH, without comments or layout."""
    roots = [entry.parent, *(Path(each) for each in os.environ.get("PYTHONPATH", "").split(os.pathsep) if each)]
    roots = [root for root in map(Path.resolve, roots) if "site-packages" not in root.parts and root != PACKAGE.parent]
    found = [entry.resolve()]
    for path in found:
        yield ast.unparse(tree := syntax_of(path))
        found += [each for each in dict.fromkeys(_imported(path, tree, roots)) if each not in found]


def content_digest(path: Path) -> str:
    try:
        state = path.stat()
        return _content_digest(path.resolve(), state.st_size, state.st_mtime_ns)
    except OSError as error:
        raise InputError(f"{path}: cannot be read ({error.strerror}).") from None


@functools.cache
def _content_digest(path: Path, _size: int, _modified: int) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def files_digest(paths: Sequence[Path]) -> str | None:
    parts = [part for path in paths for part in (_sources(path) if path.suffix == ".py" else [content_digest(path)])]
    return hashlib.sha256("\0".join(parts).encode(errors="backslashreplace")).hexdigest()[:16] if parts else None
