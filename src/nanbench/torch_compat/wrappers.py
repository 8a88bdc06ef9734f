"""Seeing through what trainers wrap a model in: DDP, torch.compile, and an autocast of their own."""

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import nn

from nanbench.torch_compat import private
from nanbench.torch_compat.dtypes import HALF_DTYPES
from nanbench.torch_compat.patches import wrap
from nanbench.torch_compat.private import TorchDispatchMode


def unwrapped(model: nn.Module) -> nn.Module:
    """Takes off the parallel wrappers, which need other ranks or threads, and torch.compile, which hides operations."""
    if isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel):
        return unwrapped(model.module)
    original = private.compiled_original(model)
    return model if original is None else unwrapped(original)


def eagerly() -> AbstractContextManager[Any]:
    """A compiled part or function inside the model runs as it was written. Before torch 2.6 it stays compiled."""
    is_needed = private.compiler() and hasattr(torch.compiler, "set_stance")
    if is_needed:
        return torch.compiler.set_stance("force_eager")
    return nullcontext()


class _Imposed(threading.local):
    """This is the dtype that one thread's autocast regions are given."""

    dtype: torch.dtype | None = None


_imposed = _Imposed()


@contextmanager
def imposing(dtype: torch.dtype, *, keep_enabled: bool = False) -> Iterator[None]:
    """Every autocast region that the block turns on gets `dtype`, whatever it asks for. With fp32 it stays off.

    Accelerate and the Trainer wrap `forward` in such a region, which would overrule any that is opened around it.
    """

    def overruling(stock_enter: Any) -> Any:
        def enter(region: Any, /) -> Any:
            entered = stock_enter(region)  # its exit puts back what was there before, whatever is set here
            if _imposed.dtype is not None and private.is_enabled(region):
                torch.set_autocast_dtype(region.device, _imposed.dtype)
                torch.set_autocast_enabled(region.device, keep_enabled or _imposed.dtype in HALF_DTYPES)
            return entered

        return enter

    with ExitStack() as stack:
        wrap(stack, "torch:autocast.__enter__", overruling)
        stack.callback(setattr, _imposed, "dtype", _imposed.dtype)
        _imposed.dtype = dtype
        yield


class _Retyped(TorchDispatchMode):
    """This mode turns each cast to a half dtype into one to fp32."""

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self._dtype = dtype

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        return func(*args, **(kwargs | {"dtype": self._dtype} if kwargs.get("dtype") in HALF_DTYPES else kwargs))


@contextmanager
def really_in(dtype: torch.dtype, *, keep_enabled: bool = False) -> Iterator[None]:
    """It does what `imposing` does. In fp32 a model's own `.half()` gives fp32 too."""
    with imposing(dtype, keep_enabled=keep_enabled), ExitStack() as stack:
        if dtype == torch.float32:
            stack.enter_context(_Retyped(dtype))
        yield
