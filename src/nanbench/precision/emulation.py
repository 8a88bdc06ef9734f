"""A GPU's half precision on a CPU.

Stock CPU autocast picks other dtypes than CUDA's, and most CPUs multiply half matrices many times slower than fp32.
So the first use wraps torch's CPU autocast kernels. Inside `emulate` they follow CUDA's rules, and they compute
sums as a GPU does: half inputs, fp32 sums, a half result. Outside it they call torch's own kernels.
Autograd records the casts, so the backward pass rounds at the same places wherever it is called from.
"""

import functools
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from nanbench.precision import cuda_rules
from nanbench.torch_compat import private
from nanbench.torch_compat.dtypes import HALF_DTYPES

_CAN_CALL_STOCK = hasattr(torch.library, "get_kernel")  # from torch 2.9


class _State(threading.local):
    """This is the emulation that one thread is in."""

    emulating = False
    widen = True
    blocks = 0
    # Activation checkpointing repeats a forward pass during the backward one, after our block has ended.
    last_forward_emulated = False
    last_block_cast = False
    casts: "dict[tuple[int, torch.dtype], tuple[Tensor, Tensor]] | None" = None  # for the outermost block


_state = _State()


def blocks_entered() -> int:
    return _state.blocks


def is_emulating() -> bool:
    return _state.emulating


def widened(op: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Runs `op` in fp32 and rounds the result, if its operands are all of one half dtype."""
    tensors = [value for value in _tensors(args) if value.is_floating_point()]
    dtypes = {value.dtype for value in tensors}
    # A float8 or quantised tensor only poses as a half one, and has its own products.
    if len(dtypes) != 1 or (half := dtypes.pop()) not in HALF_DTYPES or any(map(private.poses_as_tensor, tensors)):
        return op(*args, **kwargs)
    args, kwargs = cuda_rules.cast_arguments(args, kwargs, torch.float32)
    return cuda_rules.cast(op(*args, **kwargs), half)


def _tensors(values: tuple[Any, ...] | list[Any]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, cuda_rules.SEQUENCES):
            yield from _tensors(value)


def _cached_cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Autocast casts a weight once for a whole block. So the gradients of its uses add up in half."""
    is_weight = (
        tensor.dtype == torch.float32 and tensor.is_leaf and tensor.requires_grad and not private.is_view(tensor)
    )
    if _state.casts is None or not (is_weight and torch.is_grad_enabled() and torch.is_autocast_cache_enabled()):
        return tensor.to(dtype)
    key = (id(tensor), dtype)
    if key not in _state.casts:
        _state.casts[key] = tensor, tensor.to(dtype)  # holding the weight keeps its id its own
    return _state.casts[key][1]


def _kernel(op: Any, name: str, has_rule: bool, stock: Any) -> Callable[..., Any]:
    sums_in_fp32 = name in cuda_rules.SUMMED_IN_FP32
    own_key = private.key_set(private.AUTOCAST_CPU)
    later_keys = private.keys_after(private.AUTOCAST_CPU)

    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        if _state.emulating:
            emulated = True
            casts = torch.is_autocast_enabled("cuda")
        elif private.current_backward_id() != -1:
            emulated = _state.last_forward_emulated
            casts = _state.last_block_cast
        else:
            emulated = casts = _state.last_forward_emulated = False
        if not emulated and stock is not None:
            return stock.call_boxed(keys, *args, **kwargs)
        if not (emulated and (has_rule or sums_in_fp32)):
            return op.redispatch(keys & later_keys, *args, **kwargs)
        with private.excluding_keys(own_key):
            if casts and has_rule:
                args, kwargs = cuda_rules.apply_rule(name, args, kwargs, torch.get_autocast_dtype("cpu"), _cached_cast)
            if sums_in_fp32 and (_state.widen or name in cuda_rules.RECURRENT) and not _is_sparse(name, args):
                return widened(op, args, kwargs)
            return op(*args, **kwargs)

    return kernel


def _is_sparse(name: str, args: tuple[Any, ...]) -> bool:
    """A sparse gradient sums nothing, and cannot pass back through a cast."""
    place = {"embedding": 4, "embedding_bag": 5}.get(name, len(args))
    return place < len(args) and bool(args[place])


@functools.cache
def _kernels() -> list[tuple[Any, Callable[..., Any]]]:
    found = []
    for qualified in private.all_operation_names():
        namespace, _, full_name = qualified.partition("::")
        name, _, overload = full_name.partition(".")
        if namespace != "aten":
            continue
        on_cpu_list = private.has_kernel(qualified, "AutocastCPU")
        has_rule = name in cuda_rules.ALL and (
            private.has_kernel(qualified, "AutocastCUDA") or name in cuda_rules.RECURRENT
        )
        if has_rule or on_cpu_list or (name in cuda_rules.SUMMED_IN_FP32 and overload in ("", "padding_idx")):
            op = getattr(getattr(torch.ops.aten, name), overload or "default")
            stock = torch.library.get_kernel(op, private.AUTOCAST_CPU) if on_cpu_list and _CAN_CALL_STOCK else None
            found.append((op, _kernel(op, name, has_rule, stock)))
    return found


@functools.cache
def _library() -> torch.library.Library:
    """The cache keeps it alive, and with it the kernels."""
    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch warns of every replaced kernel
        for op, kernel in _kernels():
            library.impl(op, kernel, "AutocastCPU", with_keyset=True)
    return library


@contextmanager
def installed() -> Iterator[None]:
    """Keeps our kernels in place for the block. Where they can call torch's own, they stay after it too."""
    is_first = not _library.cache_info().currsize
    library = _library()
    try:
        yield
    finally:
        if is_first and not _CAN_CALL_STOCK:
            private.remove_kernels(library)
            _library.cache_clear()


@contextmanager
def emulate(dtype: torch.dtype, *, cast: bool) -> Iterator[None]:
    """With `cast`, the block gets CUDA's autocast.

    Without, it gets only the fp32 sums, for a model that is half throughout.
    """
    with installed(), ExitStack() as restore:
        restore.callback(vars(_state).update, emulating=_state.emulating, casts=_state.casts)
        restore.callback(torch.set_autocast_enabled, "cuda", torch.is_autocast_enabled("cuda"))
        restore.callback(torch.set_autocast_dtype, "cuda", torch.get_autocast_dtype("cuda"))
        _state.emulating = True
        _state.last_forward_emulated = True
        _state.last_block_cast = cast
        _state.blocks += 1
        _state.casts = {} if _state.casts is None else _state.casts
        # CUDA's own switch says whether to cast, so a model's `torch.autocast("cuda", enabled=False)` works here too.
        torch.set_autocast_enabled("cuda", cast)
        torch.set_autocast_dtype("cuda", dtype)
        with torch.autocast("cpu", dtype=dtype):
            yield


@contextmanager
def sums_left_in_half() -> Iterator[None]:
    """This is for a dispatch mode that wants to see half sums as such, and calls `widened` itself."""
    before = _state.widen
    _state.widen = False
    try:
        yield
    finally:
        _state.widen = before
