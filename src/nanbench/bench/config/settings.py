"""Strict, typed settings from YAML, with errors that name the file and the key."""

import copy
import typing
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from nanbench.errors import InputError, suggestion
from nanbench.files import MAX_NESTING, read_text, too_deep

MAX_YAML_VALUES = 100_000


class Settings(BaseModel):
    """This is a group of settings. An unknown key is an error."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True)


def added(default: Any) -> Any:
    """Declares a setting that is newer than some stored runs.

    At its default it is no part of a run's key, so theirs hold.
    """
    return Field(default=default, exclude_if=lambda value: value == default)


class _Loader(yaml.SafeLoader):
    """This YAML loader refuses a key that appears twice, and a file past the limits of size and nesting."""

    def __init__(self, text: str, where: object) -> None:
        super().__init__(text)
        self._where = where
        self._depth = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        self._depth += 1
        if self._depth > MAX_NESTING + 1:
            raise too_deep(self._where)
        node = super().compose_node(parent, index)
        self._depth -= 1
        return node

    def construct_document(self, node: Any) -> Any:
        """Through aliases, a few lines can hold themselves or stand for a billion values."""
        waiting = [(node, 0)]
        for inner, depth in waiting:
            if depth > MAX_NESTING:
                raise too_deep(self._where)
            if len(waiting) > MAX_YAML_VALUES:
                raise InputError(f"{self._where}: more than the limit of {MAX_YAML_VALUES:,} values, with its aliases.")
            if isinstance(inner, yaml.SequenceNode):
                waiting += [(item, depth + 1) for item in inner.value]
            elif isinstance(inner, yaml.MappingNode):
                waiting += [(item, depth + 1 + key.value.count(".")) for key, item in inner.value]
        return super().construct_document(node)

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        seen = set()
        for key, _ in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise yaml.MarkedYAMLError(problem="a key must be plain text", problem_mark=key.start_mark)
            name = key.value
            if name in seen:  # PyYAML would keep the last without a word
                raise yaml.MarkedYAMLError(problem=f'the key "{name}" appears twice', problem_mark=key.start_mark)
            seen.add(name)
        return node


def read_yaml(path: Path) -> dict[str, Any]:
    try:
        value = _Loader(read_text(path).replace("\t", "  "), path).get_single_data()
    except InputError:
        raise
    except (yaml.YAMLError, ValueError) as error:  # such as a date in a thirteenth month
        mark = getattr(error, "problem_mark", None)
        line = f", line {mark.line + 1}" if mark else ""
        raise InputError(f"{path}{line}: not valid YAML ({getattr(error, 'problem', error)}).") from None
    if not isinstance(value, dict):
        raise InputError(f"{path}: expected YAML keys and values.")
    return value


def parse_assignment(text: str) -> tuple[str, Any]:
    key, equals, value = text.partition("=")
    if not (equals and key.strip()):
        raise InputError(f'--set {text}: expected KEY=VALUE, such as "optimiser.clip=5".')
    if key.count(".") >= MAX_NESTING:
        raise too_deep(f"--set {key[:60]}")
    try:
        return key.strip(), _Loader(value, f"--set {key}").get_single_data()
    except InputError:
        raise
    except (yaml.YAMLError, ValueError):
        raise InputError(f"--set {text}: the value is not valid YAML.") from None


def overridden(settings: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a copy with the overrides merged in. Their keys may be dotted, nested or both."""
    merged = copy.deepcopy(dict(settings))
    for dotted, value in overrides.items():
        key, dot, rest = str(dotted).partition(".")
        inner = {rest: value} if dot else value
        if isinstance(inner, Mapping):
            inner = overridden(merged[key] if isinstance(merged.get(key), dict) else {}, inner)
        merged[key] = inner
    return merged


def validated[T: BaseModel](kind: type[T], values: Any, where: object, prefix: tuple[str, ...] = ()) -> T:
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        # A misspelt key is also a missing one, and the misspelling is the more useful to hear.
        problem = min(error.errors(), key=lambda found: found["type"] != "extra_forbidden")
    path = [str(part) for part in problem["loc"]]
    key = ".".join([*prefix, *path])
    if problem["type"] == "extra_forbidden":
        stem = key.removesuffix(path[-1])
        value = problem["input"]
        while isinstance(value, dict) and len(value) == 1:
            ((inner, value),) = value.items()
            key += f".{inner}"
        valid = [stem + name for name in _keys_under(kind, path[:-1])]
        raise InputError(f'{where}: unknown key "{key}". {suggestion(key, valid)}')
    if problem["type"] == "missing":
        raise InputError(f'{where}: the key "{key}" is missing.')
    reason = problem["msg"].removeprefix("Value error, ").replace("Input should", "it should")
    if isinstance(problem["input"], dict):
        raise InputError(f"{where}: {key + ': ' if key else ''}{reason}.")
    raise InputError(f'{where}: "{key}" cannot be {problem["input"]!r}: {reason}.')


def _group_in(annotation: Any) -> type[BaseModel] | None:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return annotation
    return next(filter(None, map(_group_in, typing.get_args(annotation))), None)


def _keys_under(kind: type[BaseModel], path: list[str]) -> list[str]:
    for part in path:
        if part in kind.model_fields:  # otherwise it is a position in a list, or a name in a mapping
            kind = _group_in(kind.model_fields[part].annotation) or kind
    keys = list(kind.model_fields)
    for name, field in kind.model_fields.items():
        group = _group_in(field.annotation)
        if group:
            keys += [f"{name}.{inner}" for inner in _keys_under(group, [])]
    return keys
