"""Letting a script that was written for a GPU run unedited on a CPU, in the arithmetic that the GPU would give it.

The script and its libraries are told that there is one card. What they put on it stays on the CPU, and their CUDA
autocast and loss scaler work there. torch's own modules are told the truth, as they would call CUDA.
"""

import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from nanbench.precision.emulation import HALF_DTYPES, emulate, installed
from nanbench.precision.patches import patch
from nanbench.precision.policy import dtype_of

_CPU = torch.device("cpu")
_CARD = SimpleNamespace(name="an emulated GPU", major=8, minor=0, total_memory=2**36, multi_processor_count=1)
_IDLE = SimpleNamespace(synchronize=lambda: None, wait_stream=lambda _: None)
_ANSWERS: dict[str, Any] = {
    "is_available": True,
    "is_bf16_supported": True,
    "device_count": 1,
    "current_device": 0,
    "get_device_name": _CARD.name,
    "get_device_properties": _CARD,
    "get_device_capability": (_CARD.major, _CARD.minor),
    "mem_get_info": (_CARD.total_memory,) * 2,
    "get_rng_state_all": [],
    "get_rng_state": torch.zeros(16, dtype=torch.uint8),
    "device": nullcontext(),
    "current_stream": _IDLE,
    **dict.fromkeys(("memory_allocated", "max_memory_allocated", "memory_reserved", "max_memory_reserved"), 0),
    **dict.fromkeys(
        ("set_device", "synchronize", "empty_cache", "reset_peak_memory_stats", "set_rng_state", "set_rng_state_all")
    ),
}
# fairseq updates only the weights whose own index is this answer, so with 0 it would silently train nothing.
_MATCHED_WITH_TENSORS = ("fairseq.optim.fp16_optimizer", "current_device")


def _is_card(value: Any) -> bool:
    return isinstance(value, str | torch.device) and str(value).partition(":")[0] == "cuda"


def _on_cpu(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def moved(*args: Any, **kwargs: Any) -> Any:
        args = tuple(_CPU if _is_card(value) else value for value in args)
        is_card = {name: _is_card(value) or (name == "device" and type(value) is int) for name, value in kwargs.items()}
        return function(*args, **{name: _CPU if is_card[name] else value for name, value in kwargs.items()})

    return moved


class _StayOnCpu(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name in ("cuda", "pin_memory"):
            return args[0]
        if name == "to" and len(args) > 1 and type(args[1]) is int:
            args = (args[0], _CPU, *args[2:])
        is_named = name in ("to", "_parse_to") or "device" in kwargs
        return (_on_cpu(func) if is_named and func is not torch.device else func)(*args, **kwargs)


def _answering(stock: Callable[..., Any], answer: Any) -> Callable[..., Any]:
    @functools.wraps(stock, updated=())
    def pretend(*args: Any, **kwargs: Any) -> Any:
        asker = sys._getframe(1).f_globals.get("__name__", "")
        if (asker, stock.__name__) == _MATCHED_WITH_TENSORS:
            return _CPU.index
        return stock(*args, **kwargs) if asker.partition(".")[0] in ("torch", "nanbench") else answer

    return pretend


def _emulate_autocast(stack: ExitStack, half: torch.dtype) -> None:
    """A region of the script's, for either device, becomes CUDA's. torch's own regions are left as they are."""
    kind, own = (
        torch.autocast,
        ("torch.utils", "torch._", "nanbench.precision", "nanbench.monitor", "nanbench.diagnosis"),
    )
    initialise, enter, leave = kind.__init__, kind.__enter__, kind.__exit__

    def begin(
        region: Any,
        device_type: str,
        dtype: torch.dtype | None = None,
        enabled: bool = True,
        cache_enabled: bool | None = None,
    ) -> None:
        region.wanted, region.opened = None, []
        if device_type in ("cuda", "cpu") and not sys._getframe(1).f_globals.get("__name__", "").startswith(own):
            region.wanted = (half if dtype is None or dtype in HALF_DTYPES else None) if enabled else None
            region.is_emulated, device_type, dtype, enabled = True, "cpu", half, False
        initialise(region, device_type, dtype, enabled, cache_enabled)

    def entered(region: Any) -> Any:
        if not getattr(region, "is_emulated", False):
            return enter(region)
        region.opened.append(block := ExitStack())
        block.enter_context(emulate(half, cast=region.wanted is not None))
        return region

    def left(region: Any, *error: Any) -> Any:
        return region.opened.pop().close() if getattr(region, "is_emulated", False) else leave(region, *error)

    for name, method in (("__init__", begin), ("__enter__", entered), ("__exit__", left)):
        patch(stack, kind, name, method)


def _emulate_scaler(stack: ExitStack) -> None:
    initialise: Any = torch.amp.GradScaler.__init__

    def begin(*args: Any, **kwargs: Any) -> None:
        given = inspect.signature(initialise).bind(*args, **kwargs)
        initialise(**given.arguments | {"device": "cpu"})

    patch(stack, torch.amp.GradScaler, "__init__", begin)


@contextmanager
def as_gpu(precision: str) -> Iterator[None]:
    """Each autocast region of the script runs in `precision`, whichever half dtype it names."""
    with ExitStack() as stack:
        stack.enter_context(installed())
        for name, answer in _ANSWERS.items():
            patch(stack, torch.cuda, name, _answering(getattr(torch.cuda, name), answer))
        for name in ("get_rng_state", "get_rng_state_all", "set_rng_state", "set_rng_state_all"):
            patch(stack, torch.cuda.random, name, getattr(torch.cuda, name))
        patch(stack, nn.Module, "cuda", lambda module, *_, **__: module)
        patch(stack, torch, "load", _on_cpu(torch.load))
        _emulate_autocast(stack, dtype_of(precision))
        _emulate_scaler(stack)
        stack.enter_context(_StayOnCpu())
        yield
