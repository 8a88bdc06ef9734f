"""Seeing through what trainers wrap a model in: DDP, torch.compile, and an autocast of their own."""

import sys
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from nanbench.precision.emulation import HALF_DTYPES


def unwrapped(model: nn.Module) -> nn.Module:
    """Without the parallel wrappers, which need other ranks or threads, and torch.compile, which hides operations."""
    while isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel) or "_orig_mod" in model._modules:
        model = model.get_submodule("_orig_mod" if "_orig_mod" in model._modules else "module")
    return model


def eagerly() -> AbstractContextManager[Any]:
    """A compiled part or function inside the model runs as it was written. Before torch 2.6 it stays compiled."""
    is_needed = "torch._dynamo" in sys.modules and hasattr(torch.compiler, "set_stance")
    return torch.compiler.set_stance("force_eager") if is_needed else nullcontext()


class _Imposed(threading.local):
    dtype: torch.dtype | None = None


_imposed = _Imposed()


@contextmanager
def imposing(dtype: torch.dtype, *, keep_enabled: bool = False) -> Iterator[None]:
    """Every autocast region that the block turns on gets `dtype`, whatever it asks for. With fp32 it stays off.

    Accelerate and the Trainer wrap `forward` in such a region, which would overrule any that is opened around it.
    """
    stock_enter, before = torch.autocast.__enter__, _imposed.dtype

    def enter(region: Any) -> Any:
        entered = stock_enter(region)  # its exit puts back what was there before, whatever is set here
        if _imposed.dtype is not None and region._enabled:
            torch.set_autocast_dtype(region.device, _imposed.dtype)
            torch.set_autocast_enabled(region.device, keep_enabled or _imposed.dtype in HALF_DTYPES)
        return entered

    torch.autocast.__enter__, _imposed.dtype = enter, dtype  # type: ignore[method-assign]
    try:
        yield
    finally:
        torch.autocast.__enter__, _imposed.dtype = stock_enter, before  # type: ignore[method-assign]


class _Retyped(TorchDispatchMode):
    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self._dtype = dtype

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        return func(*args, **(kwargs | {"dtype": self._dtype} if kwargs.get("dtype") in HALF_DTYPES else kwargs))


@contextmanager
def really_in(dtype: torch.dtype, *, keep_enabled: bool = False) -> Iterator[None]:
    """As `imposing`. In fp32 a model's own `.half()` gives fp32 too."""
    with imposing(dtype, keep_enabled=keep_enabled), ExitStack() as stack:
        if dtype == torch.float32:
            stack.enter_context(_Retyped(dtype))
        yield
