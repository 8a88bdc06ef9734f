"""A remedy of the user's own: the file remedies/NAME.py, which is a variant of every recipe."""

import ast
from collections.abc import Callable
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from nanbench.bench.config.own_code import load_python, syntax_of
from nanbench.bench.home import HOME
from nanbench.errors import InputError, suggestion

HOOKS = ("change_model", "added_loss", "after_update")


def remedy_folders() -> list[Path]:
    """An export carries the first."""
    return [HOME / "remedies", Path.cwd() / "remedies"]


def remedy_files() -> dict[str, Path]:
    return {path.stem: path for folder in remedy_folders() for path in sorted(folder.glob("[!_.]*.py"))}


def remedy_file(name: str) -> Path:
    files = remedy_files()
    if name not in files:
        raise InputError(f"remedies/{name}.py: not found here. {suggestion(name, files) if files else ''}".strip())
    return files[name]


def variant_fields(name: str) -> dict[str, Any]:
    """Reads them from the file's text, which is not run. The first line of its docstring is its title."""
    tree = syntax_of(remedy_file(name))
    about = ast.get_docstring(tree) or name
    changes_model = any(isinstance(node, ast.FunctionDef) and node.name == "change_model" for node in tree.body)
    title = about.splitlines()[0].removesuffix(".")
    changes = "model" if changes_model else "training"
    return {"about": " ".join(about.split()), "title": title, "changes": changes, "set": {"remedy": name}}


def remedy_hooks(name: str | None) -> dict[str, Callable[..., Any]]:
    if name is None:
        return {}
    path = remedy_file(name)
    defined = vars(load_python(path))
    hooks = {hook: defined[hook] for hook in HOOKS if callable(defined.get(hook))}
    if not hooks:
        raise InputError(f"{path}: would do nothing, as it defines none of {', '.join(HOOKS)}.")
    for other, value in defined.items():
        if callable(value) and other not in HOOKS and (near := get_close_matches(other, {*HOOKS} - {*hooks}, 1, 0.85)):
            raise InputError(f'{path}: nothing would call "{other}". Did you mean "{near[0]}"?')
    return hooks
