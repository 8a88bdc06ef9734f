"""Letting a script that was written for a GPU run unedited on a CPU, in the arithmetic that the GPU would give it.

The script and its libraries are told that there is one card. What they put on it stays on the CPU, and their CUDA
autocast and loss scaler work there. torch's own modules are told the truth, as they would call CUDA.
"""

import functools
import importlib
import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from types import SimpleNamespace
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from nanbench.precision.emulation import installed
from nanbench.precision.policy import dtype_of
from nanbench.precision.regions import emulate_regions
from nanbench.torch_compat.patches import patch, wrap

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
    """This mode puts on the CPU whatever the script asks to have on a GPU."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        kwargs = kwargs or {}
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
        if asker.partition(".")[0] in ("torch", "nanbench"):
            return stock(*args, **kwargs)
        return answer

    return pretend


def _is_the_scripts(module: str) -> bool:
    """The benchmark's models count as a script. The rest of nanbench, and torch's own machinery, do not."""
    return module.startswith("nanbench.bench") or not module.startswith(("torch.utils", "torch._", "nanbench."))


def _emulate_scaler(stack: ExitStack) -> None:
    initialise: Any = torch.amp.GradScaler.__init__

    def begin(*args: Any, **kwargs: Any) -> None:
        given = inspect.signature(initialise).bind(*args, **kwargs)
        initialise(**given.arguments | {"device": "cpu"})

    wrap(stack, "torch.amp:GradScaler.__init__", lambda _: begin)


def _load_safetensors_on_cpu(stack: ExitStack) -> None:
    """Its reader moves the tensors itself, where no mode of torch's sees it."""
    try:
        package = importlib.import_module("safetensors")
    except ImportError:
        return
    stock = package.safe_open

    def safe_open(filename: Any, framework: Any, device: Any = "cpu", *args: Any, **kwargs: Any) -> Any:
        return stock(filename, framework, "cpu" if _is_card(device) or type(device) is int else device, *args, **kwargs)

    for module in list(sys.modules.values()):
        if getattr(module, "__dict__", {}).get("safe_open") is stock:
            patch(stack, module, "safe_open", safe_open)


@contextmanager
def as_gpu(precision: str) -> Iterator[None]:
    """Each autocast region of the script runs in `precision`, whichever half dtype it names."""
    with ExitStack() as stack:
        stack.enter_context(installed())
        for name, answer in _ANSWERS.items():
            patch(stack, torch.cuda, name, _answering(getattr(torch.cuda, name), answer))
        for name in ("get_rng_state", "get_rng_state_all", "set_rng_state", "set_rng_state_all"):
            patch(stack, torch.cuda.random, name, getattr(torch.cuda, name))
        wrap(stack, "torch.nn:Module.cuda", lambda _: lambda module, /, *_, **__: module)
        wrap(stack, "torch:load", _on_cpu)
        _load_safetensors_on_cpu(stack)
        emulate_regions(stack, _is_the_scripts, dtype_of(precision))
        _emulate_scaler(stack)
        stack.enter_context(_StayOnCpu())
        yield
