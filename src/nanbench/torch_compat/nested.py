"""The tensors inside a batch, a module's arguments or its output, whatever those are made of."""

import copy
import dataclasses
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, MutableMapping
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

_LEAVES = frozenset({type(None), bool, int, float, str, slice, torch.dtype, torch.device})
_SEQUENCES = (list, tuple)


def fields_of(value: Any) -> dict[Any, Any] | None:
    """Returns the parts of a mapping, a dataclass or a namespace, by name. Returns None for anything else."""
    if type(value) in _LEAVES:
        return None
    if isinstance(value, Mapping):
        return dict(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if not isinstance(value, SimpleNamespace):
        return None
    return dict(vars(value))


def named_tensors(value: Any, name: str = "batch") -> Iterator[tuple[str, Tensor]]:
    if isinstance(value, Tensor):
        yield name, value
    elif isinstance(value, list | tuple):
        for index, item in enumerate(value):
            yield from named_tensors(item, f"{name}[{index}]")
    else:
        for key, item in (fields_of(value) or {}).items():
            yield from named_tensors(item, f"{name}[{key!r}]" if isinstance(value, Mapping) else f"{name}.{key}")


def tensors_in(value: Any) -> list[Tensor]:
    """The watch calls this for every operation outside a module, so it builds no names."""
    if isinstance(value, Tensor):
        return [value]
    items: Iterable[Any]
    if isinstance(value, _SEQUENCES):
        items = value
    elif type(value) is dict:
        items = value.values()
    else:
        items = (fields_of(value) or {}).values()
    return [tensor for item in items if type(item) not in _LEAVES for tensor in tensors_in(item)]


def map_tensors(change: Callable[[Tensor], Any], value: Any, lists: Callable[[list[Any]], Any] = list) -> Any:
    """Returns a copy of the same shape and types.

    `lists` gets each list that holds no tensor, such as utterance ids.
    """
    if isinstance(value, Tensor):
        return change(value)
    if type(value) is dict:
        return {key: map_tensors(change, item, lists) for key, item in value.items()}
    if isinstance(value, _SEQUENCES):
        if isinstance(value, list) and not tensors_in(value):
            return lists(value)
        items = [map_tensors(change, item, lists) for item in value]
        if hasattr(value, "_fields"):
            return type(value)(*items)
        return type(value)(items)
    fields = fields_of(value)
    if fields is None:
        return value
    changed = copy.copy(value) if isinstance(value, MutableMapping) or not isinstance(value, Mapping) else {}
    for key, item in fields.items():
        if isinstance(changed, MutableMapping):
            changed[key] = map_tensors(change, item, lists)
        else:
            object.__setattr__(changed, key, map_tensors(change, item, lists))
    return changed


def recast(value: Any, old: Container[torch.dtype], new: torch.dtype) -> Any:
    """Returns it with the tensors of the `old` dtypes in the `new`. A value that has none comes back as it is."""
    if not any(tensor.dtype in old for tensor in tensors_in(value)):
        return value
    return map_tensors(lambda tensor: tensor.to(new) if tensor.dtype in old else tensor, value)


def scalar(tensor: Tensor) -> float:
    """Unlike `item`, this is no operation that a dispatch mode would see."""
    value: Any = tensor.tolist()
    return value
