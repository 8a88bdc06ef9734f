"""Where the tensors that no model made came from: which samples of a loader, and which call made them non-finite."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from nanbench.diagnosis.calls import is_real_or_complex
from nanbench.diagnosis.sites import users_line
from nanbench.diagnosis.state import is_finite
from nanbench.precision.nested import fields_of, tensors_in

_UNINITIALISED = ("empty", "empty_like", "empty_strided", "new_empty")
_ID_WORDS = ("id", "key", "utt", "name", "path", "file")


@dataclass(frozen=True)
class Birth:
    name: str
    location: str | None
    again: Callable[[], Any] | None  # None if the call overwrote its operand

    @property
    def is_uninitialised(self) -> bool:
        return self.name in _UNINITIALISED


@dataclass(frozen=True)
class Drawn:
    """One batch of a DataLoader."""

    dataset: Any
    indices: list[Any]
    ids: list[str]


def id_lists(value: Any, key: str = "", depth: int = 0) -> Iterator[list[str]]:
    """Lists of strings that may name a batch's samples. One under a key such as "text" does not."""
    if isinstance(value, list | tuple) and value and all(isinstance(item, str) for item in value):
        if any(word in key.lower() for word in _ID_WORDS) or not (key or any(" " in item for item in value)):
            yield list(value)
    elif depth < 4 and not isinstance(value, Tensor):
        parts: Mapping[Any, Any] = (
            dict(enumerate(value[:16])) if isinstance(value, list | tuple) else fields_of(value) or {}
        )
        for name, item in parts.items():
            yield from id_lists(item, name if isinstance(name, str) else "", depth + 1)


def _storage(tensor: Tensor) -> Any:
    is_plain = type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    return tensor.untyped_storage() if is_plain and torch._C._has_storage(tensor) else None


class Provenance:
    """By storage, so that a view shares it and nothing is kept longer than its tensor."""

    def __init__(self) -> None:
        self._births: WeakKeyDictionary[Any, Birth] = WeakKeyDictionary()
        self._drawn: WeakKeyDictionary[Any, Drawn] = WeakKeyDictionary()

    def birth(self, tensor: Tensor) -> Birth | None:
        return None if (storage := _storage(tensor)) is None else self._births.get(storage)

    def drawn(self, tensor: Tensor) -> Drawn | None:
        return None if (storage := _storage(tensor)) is None else self._drawn.get(storage)

    def note_batch(self, batch: Any, dataset: Any, indices: Any) -> None:
        places = list(indices) if isinstance(indices, list | tuple) else []
        drawn = Drawn(dataset, places, next(id_lists(batch), []))
        self._drawn.update({storage: drawn for storage in map(_storage, tensors_in(batch)) if storage is not None})

    def note_call(
        self, name: str, again: Callable[[], Any], operands: list[Tensor], outputs: list[Tensor], in_place: bool
    ) -> None:
        """Values are looked at only on the CPU, where that makes nothing wait."""
        given = [_storage(operand) for operand in operands]
        drawn = next(
            (self._drawn[storage] for storage in given if storage is not None and storage in self._drawn), None
        )
        for output in outputs:
            if (storage := _storage(output)) is None or not (in_place or all(storage is not other for other in given)):
                continue
            if drawn and not in_place:
                self._drawn[storage] = drawn
            if name in _UNINITIALISED:
                self._births[storage] = Birth(name, users_line(), None)
            elif not (output.is_cpu and is_real_or_complex(output)):
                self._inherit(storage, operands)
            elif output.detach().sum().isfinite() or is_finite(output.detach()):
                if in_place and output.numel() * output.element_size() == storage.nbytes():
                    self._births.pop(storage, None)
            else:
                bad = [
                    operand for operand in operands if is_real_or_complex(operand) and not is_finite(operand.detach())
                ]
                if not self._inherit(storage, bad) and (in_place or not bad):
                    self._births[storage] = Birth(name, users_line(), None if in_place else again)

    def _inherit(self, storage: Any, operands: list[Tensor]) -> bool:
        if birth := next(filter(None, map(self.birth, operands)), None):
            self._births[storage] = birth
        return birth is not None
