"""A GPU's half precision on a CPU.

Stock CPU autocast picks other dtypes than CUDA's, and most CPUs multiply half matrices many times slower than fp32.
So the first use wraps torch's CPU autocast kernels. Inside `emulate` they follow CUDA's rules, and they compute
products as tensor cores do: half inputs, fp32 sums, a half result. Outside it they call torch's own kernels.
Autograd records the casts, so the backward pass rounds at the same places wherever it is called from.
"""

import functools
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from nanbench.precision import cuda_rules

HALF_DTYPES = (torch.float16, torch.bfloat16)
_KEY = torch._C.DispatchKey.AutocastCPU
_KEY_SET = torch._C.DispatchKeySet(_KEY)


class _State(threading.local):
    emulating = False
    widen = True
    # Activation checkpointing repeats a forward pass during the backward one, after our block has ended.
    last_forward_emulated = False
    last_block_cast = False


_state = _State()


def widened(op: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Runs `op` in fp32 and rounds the result, if its operands are all of one half dtype."""
    dtypes = {value.dtype for value in _tensors(args) if value.is_floating_point()}
    if len(dtypes) != 1 or (half := dtypes.pop()) not in HALF_DTYPES:
        return op(*args, **kwargs)
    args, kwargs = cuda_rules.cast_arguments(args, kwargs, torch.float32)
    return cuda_rules.cast(op(*args, **kwargs), half)


def _tensors(values: tuple[Any, ...] | list[Any]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from _tensors(value)


def _kernel(op: Any, name: str, has_rule: bool, stock: Any) -> Callable[..., Any]:
    is_product = name in cuda_rules.HALF and name != "prelu"

    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        if _state.emulating:
            emulated, casts = True, torch.is_autocast_enabled("cuda")
        elif torch._C._current_graph_task_id() != -1:
            emulated, casts = _state.last_forward_emulated, _state.last_block_cast
        else:
            emulated = casts = _state.last_forward_emulated = False
        if not emulated and stock is not None:
            return stock.call_boxed(keys, *args, **kwargs)
        if not (emulated and has_rule):
            return op.redispatch(keys.remove(_KEY), *args, **kwargs)
        with torch._C._ExcludeDispatchKeyGuard(_KEY_SET):
            if casts:
                args, kwargs = cuda_rules.apply_rule(name, args, kwargs, torch.get_autocast_dtype("cpu"))
            return (
                widened(op, args, kwargs)
                if is_product and (_state.widen or name in cuda_rules.RECURRENT)
                else op(*args, **kwargs)
            )

    return kernel


@functools.cache
def _install() -> torch.library.Library:
    library = torch.library.Library("aten", "IMPL")
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch warns of every replaced kernel
        for qualified in torch._C._dispatch_get_all_op_names():
            namespace, _, full_name = qualified.partition("::")
            name, _, overload = full_name.partition(".")
            if namespace != "aten":
                continue
            on_cpu_list = has_kernel(qualified, "AutocastCPU")
            has_rule = name in cuda_rules.ALL and (
                has_kernel(qualified, "AutocastCUDA") or name in cuda_rules.RECURRENT
            )
            if has_rule or on_cpu_list:
                op = getattr(getattr(torch.ops.aten, name), overload or "default")
                stock = torch.library.get_kernel(op, _KEY) if on_cpu_list else None
                library.impl(op, _kernel(op, name, has_rule, stock), "AutocastCPU", with_keyset=True)
    return library  # the cache keeps it alive, and with it the kernels


@contextmanager
def emulate(dtype: torch.dtype, *, cast: bool) -> Iterator[None]:
    """With `cast`, CUDA's autocast. Without, only the fast products, for a model that is half throughout."""
    _install()
    before = _state.emulating, torch.is_autocast_enabled("cuda"), torch.get_autocast_dtype("cuda")
    _state.emulating, _state.last_forward_emulated, _state.last_block_cast = True, True, cast
    # CUDA's own switch says whether to cast, so a model's `torch.autocast("cuda", enabled=False)` works here too.
    torch.set_autocast_enabled("cuda", cast)
    torch.set_autocast_dtype("cuda", dtype)
    try:
        with torch.autocast("cpu", dtype=dtype):
            yield
    finally:
        _state.emulating = before[0]
        torch.set_autocast_enabled("cuda", before[1])
        torch.set_autocast_dtype("cuda", before[2])


@contextmanager
def products_left_in_half() -> Iterator[None]:
    """For a dispatch mode that wants to see half products as such, and calls `widened` itself."""
    before, _state.widen = _state.widen, False
    try:
        yield
    finally:
        _state.widen = before
