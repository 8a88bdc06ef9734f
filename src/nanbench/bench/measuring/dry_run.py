"""Running torch code on fake tensors, which have a shape, a dtype and a device but take no memory and no arithmetic.

A model also needs values, such as its clips' lengths and its random masks. So a small tensor has a real twin on the
CPU for as long as its inputs have. An operation whose result's shape depends on values runs on those twins.
"""

import copy
import functools
import math
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensor,
    FakeTensorMode,
    UnsupportedOperatorException,
)
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.flop_counter import flop_registry

_LARGEST_TWIN = 2**17  # values
_NO_DEVICE = torch.device("meta")
_BLOCK = 512  # bytes, to which CUDA's allocator rounds


class DryRun(TorchDispatchMode):
    """Counts the bytes of all live tensors on `device`, and the arithmetic of products and convolutions."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device = device
        self.live_bytes = 0
        self.peak_bytes = 0
        self.flops = 0
        self.operations = 0
        self.moved_bytes = 0
        self._hides_device = device.type == "cuda" and not torch.cuda.is_available()
        self._counted: set[int] = set()
        self._twins: dict[int, torch.UntypedStorage] = {}  # by storage, so that views and writes carry over

    def placed(self, real: Tensor) -> Tensor:
        """Returns a fake copy on the device."""
        fake = torch.empty(real.shape, dtype=real.dtype, device=self.device)
        if real.numel() <= _LARGEST_TWIN:
            self._pair(fake, real)
        return fake

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # Autograd would wait on the streams of a card that is not there, so in a backward pass it is shown none.
        if op is torch.ops.prim.device.default and self._hides_device and _is_in_backward():
            if args[0].fake_device == self.device:
                return _NO_DEVICE
            return args[0].fake_device
        if kwargs.get("device") == _NO_DEVICE:
            kwargs["device"] = self.device
        if op.name().startswith(("aten::_use_cudnn_ctc_loss", "aten::_use_miopen_ctc_loss")):
            return False  # neither takes padded transcripts
        if op.namespace != "aten":
            return op(*args, **kwargs)
        inputs = _tensors((args, kwargs))
        try:
            result = op(*args, **kwargs)
        except (DataDependentOutputException, DynamicOutputShapeException, UnsupportedOperatorException):
            real = self._for_real(op, args, kwargs)
            result = tree_map_only(Tensor, self.placed, real)
        else:
            self._follow(op, args, kwargs, inputs, result)
        for tensor in _tensors(result):
            self._count(tensor)
        if not (op.is_view or "empty" in op.name() or op is torch.ops.aten._unsafe_view.default):
            self.operations += 1
            self.moved_bytes += sum(each.numel() * each.element_size() for each in (*inputs, *_tensors(result)))
        formula = flop_registry.get(op.overloadpacket)
        if formula:
            self.flops += formula(*args, **kwargs, out_val=result)
        return result

    def _follow(self, op: Any, args: Any, kwargs: Any, inputs: list[Tensor], result: Any) -> None:
        outputs = _tensors(result)
        if op.is_view or "empty" in op.name():
            if op is torch.ops.aten.lift_fresh.default and not isinstance(args[0], FakeTensor):
                self._pair(result, args[0])
        elif all(map(self._has_twin, inputs)) and all(each.numel() <= _LARGEST_TWIN for each in outputs):
            for fake, real in zip(outputs, _tensors(self._for_real(op, args, kwargs)), strict=True):
                if not op._schema.is_mutable:
                    self._pair(fake, real)
        elif op._schema.is_mutable:
            for tensor in outputs:
                self._twins.pop(_identity(tensor), None)

    def _for_real(self, op: Any, args: Any, kwargs: Any) -> Any:
        with _disable_current_modes():
            args, kwargs = tree_map_only(FakeTensor, self._twin, (args, kwargs))
            return op(*args, **kwargs | ({"device": torch.device("cpu")} if "device" in kwargs else {}))

    def _has_twin(self, tensor: Tensor) -> bool:
        return not isinstance(tensor, FakeTensor) or _identity(tensor) in self._twins

    def _twin(self, fake: Tensor) -> Tensor:
        """Ones stand for values that are not known: finite, and true."""
        storage = self._twins.get(_identity(fake))
        if storage is None:
            return torch.ones(fake.shape, dtype=fake.dtype)
        return torch.empty(0, dtype=fake.dtype).set_(storage, fake.storage_offset(), fake.shape, fake.stride())

    def _pair(self, fake: Tensor, real: Tensor) -> None:
        self._count(fake)
        with _disable_current_modes():
            self._twins[_identity(fake)] = torch.UntypedStorage(fake.untyped_storage().nbytes())
            self._twin(fake).copy_(real)

    def _count(self, tensor: Tensor) -> None:
        if not isinstance(tensor, FakeTensor) or (identity := _identity(tensor)) in self._counted:
            return
        size = math.ceil(tensor.untyped_storage().nbytes() / _BLOCK) * _BLOCK
        size *= tensor.fake_device.type == self.device.type
        self._counted.add(identity)
        self.live_bytes += size
        self.peak_bytes = max(self.peak_bytes, self.live_bytes)
        weakref.finalize(tensor.untyped_storage(), self._free, identity, size)

    def _free(self, identity: int, size: int) -> None:
        self._counted.remove(identity)
        self._twins.pop(identity, None)
        self.live_bytes -= size


def _is_in_backward() -> bool:
    """A checkpoint's second forward pass does not count, as it must see what its first saw."""
    return torch._C._current_graph_task_id() != -1 and not torch.is_grad_enabled()


def _identity(tensor: Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def _tensors(values: Any) -> list[Tensor]:
    return [value for value in tree_leaves(values) if isinstance(value, Tensor)]


def fake_copy(model: nn.Module, run: DryRun) -> Any:
    """Returns a copy with its weights and buffers on the run's device."""
    fakes = {id(buffer): run.placed(buffer) for buffer in model.buffers()}
    for weight in model.parameters():
        fakes[id(weight)] = nn.Parameter(torch.empty_like(weight, device=run.device), weight.requires_grad)
    with _disable_current_modes():
        return copy.deepcopy(model, fakes)


@functools.cache
def _claim_another_accelerator() -> None:
    """Autograd asks the process's accelerator for its streams, which fails for a card that is not there."""
    absent = SimpleNamespace(is_available=lambda: False, is_initialized=lambda: False)
    torch.utils.backend_registration._setup_privateuseone_for_python_backend("absent", absent)


@contextmanager
def dry_run(device: torch.device) -> Iterator[DryRun]:
    """On "cuda" it needs no card, but then changes torch for the rest of the process."""
    with ExitStack() as stack:
        if device.type == "cuda" and not torch.cuda.is_available():
            _claim_another_accelerator()
            stack.enter_context(patch("torch.cuda.amp.common.amp_definitely_not_available", lambda: False))
            stack.enter_context(patch("torch.cuda.is_bf16_supported", lambda *_, **__: True))
        stack.enter_context(FakeTensorMode(allow_non_fake_inputs=True, allow_fallback_kernels=False))
        stack.enter_context(torch.autograd.set_multithreading_enabled(False))
        yield stack.enter_context(DryRun(device))
