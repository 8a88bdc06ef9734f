"""A user's batch, whatever it is made of: its tensors, and other choices of its samples."""

import copy
import dataclasses
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from types import SimpleNamespace
from typing import Any

from torch import Tensor


def fields_of(value: Any) -> dict[Any, Any] | None:
    """The parts of a mapping, a dataclass or a namespace, by name. None for anything else."""
    if isinstance(value, Mapping):
        return dict(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return dict(vars(value)) if isinstance(value, SimpleNamespace) else None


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
    return [tensor for _, tensor in named_tensors(value)]


def map_tensors(change: Callable[[Tensor], Any], value: Any, lists: Callable[[list[Any]], Any] = list) -> Any:
    """A copy of the same shape and types. `lists` gets each list that holds no tensor, such as utterance ids."""
    if isinstance(value, Tensor):
        return change(value)
    if isinstance(value, list | tuple):
        if isinstance(value, list) and not tensors_in(value):
            return lists(value)
        items = [map_tensors(change, item, lists) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if (fields := fields_of(value)) is None:
        return value
    changed = copy.copy(value) if isinstance(value, MutableMapping) or not isinstance(value, Mapping) else {}
    for key, item in fields.items():
        if isinstance(changed, MutableMapping):
            changed[key] = map_tensors(change, item, lists)
        else:
            object.__setattr__(changed, key, map_tensors(change, item, lists))
    return changed


def copied(batch: Any) -> Any:
    """A model may write into its input, and a gradient must not reach the user's own graph."""
    return map_tensors(lambda tensor: tensor.detach().clone().requires_grad_(tensor.requires_grad), batch)


def batch_size(batch: Any) -> int:
    sizes = Counter(len(tensor) for tensor in tensors_in(batch) if tensor.dim())
    return sizes.most_common(1)[0][0] if sizes else 0


def take(batch: Any, indices: Sequence[int], *, cut_padding: bool = False) -> Any:
    """These samples, in this order. With `cut_padding`, for models that need the longest to fill the batch."""
    size, rows = batch_size(batch), list(indices)
    longest = {}
    if cut_padding:
        lengths = [tensor for tensor in tensors_in(batch) if tensor.shape == (size,) and not tensor.is_floating_point()]
        longest = {int(tensor.max()): int(tensor[rows].max()) for tensor in lengths}

    def pick(tensor: Tensor) -> Tensor:
        if not tensor.dim() or len(tensor) != size:
            return tensor
        axis = next((axis for axis in range(1, tensor.dim()) if tensor.shape[axis] in longest), None)
        return tensor[rows] if axis is None else tensor[rows].narrow(axis, 0, longest[tensor.shape[axis]])

    return map_tensors(pick, batch, lambda items: [items[row] for row in rows] if len(items) == size else items)
