"""Naming the rows of a batch: by utterance id, or by their place in the data set. A wrong name is worse than none."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from nanbench.torch_compat.nested import fields_of, tensors_in

_ID_WORDS = ("id", "key", "utt", "name", "path", "file")
Name = int | str


@dataclass(frozen=True)
class BatchSource:
    """This is one batch of a DataLoader."""

    dataset: Any
    indices: list[Any]
    ids: list[str]
    is_collated_in_order: bool  # by torch's own function; another may sort the clips by length
    is_in_order: bool = True  # the script has done nothing since that could move its rows

    def fetched(self) -> Iterator[tuple[Any, list[Tensor]]]:
        for index in self.indices:
            with suppress(Exception):
                yield index, list(_arrays(self.dataset[index]))


def _arrays(sample: Any) -> Iterator[Tensor]:
    parts = sample if isinstance(sample, list | tuple) else (fields_of(sample) or {None: sample}).values()
    for part in parts:
        yield from tensors_in(
            torch.as_tensor(part) if getattr(getattr(part, "dtype", None), "kind", "") == "f" else part
        )


def id_lists(value: Any, key: str = "", depth: int = 0) -> Iterator[list[str]]:
    """Lists of strings that may name a batch's samples. One under a key such as "text" does not."""
    if isinstance(value, list | tuple) and value and all(isinstance(item, str) for item in value):
        is_named_as_ids = any(word in key.lower() for word in _ID_WORDS)
        if is_named_as_ids or not (key or any(" " in item for item in value)):
            yield list(value)
    elif depth < 4 and not isinstance(value, Tensor):
        parts: Mapping[Any, Any] = (
            dict(enumerate(value[:16])) if isinstance(value, list | tuple) else fields_of(value) or {}
        )
        for name, item in parts.items():
            yield from id_lists(item, name if isinstance(name, str) else "", depth + 1)


def _lies_in(sample: Tensor, row: Tensor) -> bool:
    """Looks at the start of the padded row."""
    if not (sample.is_floating_point() and sample.dim() == row.dim() > 0 and sample.numel()):
        return False
    start = row[tuple(map(slice, sample.shape))].detach().cpu()
    return start.shape == sample.shape and torch.allclose(start, sample.to(start.dtype), 0, 0, equal_nan=True)


def names_of(
    rows: Sequence[int], size: int, ids: list[list[str]], inputs: list[tuple[Tensor, BatchSource]]
) -> list[Name]:
    """`ids` were given to the model with the batch. Where no loader was seen, a row's name is its number."""
    inputs = [(value, drawn) for value, drawn in inputs if value.dim() and len(value) == size]
    in_order = [drawn for _, drawn in inputs if all(each.is_in_order for _, each in inputs)]
    lists: list[list[Any]] = [*ids, *(drawn.ids for drawn in in_order)]
    lists += [drawn.indices for drawn in in_order if drawn.is_collated_in_order]
    names = next((names for names in lists if len(names) == size), None)
    if not rows or not (names or any(drawn.indices for _, drawn in inputs)):
        return list(rows)
    found = [names[row] for row in rows] if names else _by_value(rows, inputs)
    return [name if isinstance(name, int | str) else str(name) for name in found]


def _by_value(rows: Sequence[int], inputs: list[tuple[Tensor, BatchSource]]) -> list[Any]:
    samples = list(inputs[0][1].fetched())
    found = []
    for row in rows:
        fitting = [
            index
            for index, arrays in samples
            if any(_lies_in(each, value[row]) for each in arrays for value, _ in inputs)
        ]
        if len(fitting) != 1:
            return []
        found += fitting
    return found
