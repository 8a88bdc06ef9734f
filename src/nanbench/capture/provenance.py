"""Where the tensors that no model made came from: which batch of a loader, and which call made them non-finite."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import Tensor

from nanbench.capture.samples import BatchSource
from nanbench.torch_compat import private
from nanbench.torch_compat.dtypes import HALF_DTYPES
from nanbench.torch_compat.nested import scalar, tensors_in
from nanbench.tracing.calls import is_real_or_complex, real_view
from nanbench.tracing.sites import users_line
from nanbench.tracing.state import is_finite

_UNINITIALISED = ("empty", "empty_like", "empty_strided", "new_empty")
_REORDERING = ("getitem", "index", "gather", "take", "sort", "flip", "roll", "cat", "stack", "transpose", "permute")
_MOVING = (*_REORDERING, "to", "half", "bfloat16", "cuda", "cpu", "type", "clone", "contiguous", "pad", "_like", "new_")
_DEEPEST = 16


@dataclass(frozen=True)
class TensorOrigin:
    """This is a call that may have made a tensor non-finite. A value on a GPU is looked at only after a failure."""

    name: str
    location: str | None
    is_mid_step: bool  # a model had been called, so it was no loading of data
    again: Callable[[], Any] | None = None
    total: Tensor | None = None  # of its result, on the device
    earlier: tuple["TensorOrigin", ...] = ()
    depth: int = 0

    @property
    def is_uninitialised(self) -> bool:
        return self.name in _UNINITIALISED

    def first_at_fault(self) -> "TensorOrigin | None":
        if self.total is None:
            return self
        if is_finite(self.total):
            return None
        return next(filter(None, map(TensorOrigin.first_at_fault, self.earlier)), self)


def _storage(tensor: Tensor) -> Any:
    is_plain = type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    if is_plain and private.has_storage(tensor):
        return tensor.untyped_storage()
    return None


def _is_on_host(tensor: Tensor) -> bool:
    return tensor.is_cpu


class Provenance:
    """It keeps origins by storage, so that a view shares one and nothing is kept longer than its tensor."""

    def __init__(self) -> None:
        self._made: WeakKeyDictionary[Any, TensorOrigin] = WeakKeyDictionary()
        self._drawn: WeakKeyDictionary[Any, BatchSource] = WeakKeyDictionary()
        self._from_half: WeakSet[Any] = WeakSet()

    def made(self, tensor: Tensor) -> TensorOrigin | None:
        if not self._made or (storage := _storage(tensor)) is None:
            return None
        return self._made.get(storage)

    def first_at_fault(self, tensors: list[Tensor]) -> TensorOrigin | None:
        """Gives the call of the script's that made one of these non-finite. It waits only if the script wrote one."""
        origins = filter(None, map(self.made, tensors if self._made else []))
        return next(filter(None, map(TensorOrigin.first_at_fault, origins)), None)

    def is_from_half(self, tensor: Tensor) -> bool:
        return bool(self._from_half) and _storage(tensor) in self._from_half

    def drawn(self, tensor: Tensor) -> BatchSource | None:
        if not self._drawn or (storage := _storage(tensor)) is None:
            return None
        return self._drawn.get(storage)

    def note_batch(self, batch: Any, drawn: BatchSource) -> None:
        self._drawn.update({storage: drawn for storage in map(_storage, tensors_in(batch)) if storage is not None})

    def note_call(
        self,
        name: str,
        again: Callable[[], Any] | None,
        operands: list[Tensor],
        outputs: list[Tensor],
        is_mid_step: bool,
    ) -> None:
        """`again` is None for a call that wrote into its operand."""
        given = [_storage(operand) for operand in operands]
        drawn = next(filter(None, map(self.drawn, operands)), None)
        if drawn and any(word in name for word in _REORDERING):
            drawn = replace(drawn, is_in_order=False)
        for output in outputs:
            storage = _storage(output)
            if storage is None or (again and any(storage is other for other in given)):
                continue
            is_rounded = output.dtype in HALF_DTYPES and not any(word in name for word in _MOVING)
            if (is_rounded and operands) or any(map(self.is_from_half, operands)):
                self._from_half.add(storage)
            if drawn and again:
                self._drawn[storage] = drawn
            if name in _UNINITIALISED:
                self._made[storage] = TensorOrigin(name, users_line(), is_mid_step)
            elif is_real_or_complex(output):
                self._note_values(name, again, operands, output.detach(), is_mid_step)

    def _note_values(
        self, name: str, again: Callable[[], Any] | None, operands: list[Tensor], output: Tensor, is_mid_step: bool
    ) -> None:
        storage = output.untyped_storage()
        total = real_view(output).sum(dtype=torch.float32)
        overwrites = again is None and output.numel() * output.element_size() == storage.nbytes()
        if not _is_on_host(output):
            earlier = tuple(
                made
                for made in map(self.made, operands)
                if made and made.depth < _DEEPEST and not (overwrites and made.is_uninitialised)
            )
            depth = 1 + max((made.depth for made in earlier), default=0)
            self._made[storage] = TensorOrigin(name, users_line(), is_mid_step, None, total, earlier, depth)
        elif math.isfinite(scalar(total)) or is_finite(output):
            if overwrites:
                self._made.pop(storage, None)
        else:
            bad = [operand for operand in operands if is_real_or_complex(operand) and not is_finite(operand.detach())]
            inherited = next(filter(None, map(self.made, bad)), None)
            if inherited:
                self._made[storage] = inherited
            elif not bad or (again is None and all(_storage(each) is storage for each in bad)):
                self._made[storage] = TensorOrigin(name, users_line(), is_mid_step, again)
