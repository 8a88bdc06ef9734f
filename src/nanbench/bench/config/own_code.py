"""The user's own Python: loading a file of it, and a digest that tells when it has changed."""

import ast
import functools
import hashlib
import importlib.util
import sys
import sysconfig
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import ModuleType

from nanbench.bench.home import PACKAGE
from nanbench.errors import InputError

_STANDARD_LIBRARY = Path(sysconfig.get_path("stdlib")).resolve()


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
    spec = importlib.util.spec_from_file_location(f"nanbench_{path.parent.name}_{path.stem}", path)
    if not (spec and spec.loader):
        raise InputError(f"{path}: not a Python file.")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    exec(compile(syntax_of(path), path, "exec"), vars(module))  # a cached .pyc is judged by its date
    return module


def _imported(path: Path, tree: ast.Module, roots: Sequence[Path]) -> Iterator[Path]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            names = [each.name for each in node.names]
            starts = roots
        elif isinstance(node, ast.ImportFrom):
            names = [f"{node.module or ''}.{each.name}" for each in node.names]
            starts = path.parents[node.level - 1 : node.level] if node.level else roots
        else:
            continue
        if starts is roots:  # another copy of nanbench on the path is not the user's code
            names = [name for name in names if name.partition(".")[0] != PACKAGE.name]
        for parts in (name.strip(".").split(".") for name in names):
            for place in (start.joinpath(*parts[: end + 1]) for start in starts for end in range(len(parts))):
                yield from filter(Path.is_file, (place.with_suffix(".py"), place / "__init__.py"))


def _own_roots(entry: Path) -> list[Path]:
    """Gives the folders that the file can import from, less those of Python, its packages and nanbench."""
    load_python(entry)  # which may add to the path
    roots = dict.fromkeys(each.resolve() for each in (entry.parent, *map(Path, sys.path)))
    return [root for root in roots if not _is_installed(root)]


def _is_installed(path: Path) -> bool:
    is_a_package = bool({"site-packages", "dist-packages"} & set(path.parts))
    return is_a_package or path.is_relative_to(_STANDARD_LIBRARY) or path == PACKAGE.parent or PACKAGE in path.parents


def _loaded_files(tree: ast.Module) -> Iterator[Path]:
    """Gives the files of the modules that it names and has loaded, as the path to them may since have been removed."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            names = [each.name for each in node.names]
        elif isinstance(node, ast.ImportFrom) and not node.level:
            names = [node.module or "", *(f"{node.module}.{each.name}" for each in node.names)]
        else:
            continue
        files = [Path(getattr(sys.modules.get(name), "__file__", None) or "").resolve() for name in names]
        yield from (file for file in files if file.suffix == ".py" and file.is_file() and not _is_installed(file))


def own_sources(entry: Path) -> Iterator[str]:
    """Gives a file and all of the user's own that it imports, without comments or layout."""
    roots = _own_roots(entry)
    found = [entry.resolve()]
    for path in found:
        tree = syntax_of(path)
        yield ast.unparse(tree)
        imported = dict.fromkeys([*_imported(path, tree, roots), *_loaded_files(tree)])
        found += [each for each in imported if each not in found]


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
    parts: list[str] = []
    for path in paths:
        parts += own_sources(path) if path.suffix == ".py" else [content_digest(path)]
    if not parts:
        return None
    return hashlib.sha256("\0".join(parts).encode(errors="backslashreplace")).hexdigest()[:16]
