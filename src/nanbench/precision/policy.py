"""The three precisions, and the two ways to apply a half one."""

import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from nanbench.errors import InputError, require_known
from nanbench.precision.emulation import emulate
from nanbench.torch_compat.dtypes import HALF_DTYPES
from nanbench.torch_compat.nested import recast

if not hasattr(torch.library, "get_kernel"):  # older torch warns even of a CUDA region that is off, as in `no_autocast`
    warnings.filterwarnings("ignore", "User provided device_type of 'cuda', but CUDA is not available")

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def dtype_of(precision: str) -> torch.dtype:
    require_known("precision", precision, DTYPES)
    return DTYPES[precision]


@contextmanager
def autocast(precision: str) -> Iterator[None]:
    """Runs the block in `"fp16"`, `"bf16"` or `"fp32"`, with CUDA autocast's arithmetic on a GPU or a CPU."""
    dtype = dtype_of(precision)
    with ExitStack() as stack:
        if dtype == torch.float32:
            stack.enter_context(no_autocast())
        else:
            stack.enter_context(emulate(dtype, cast=True))
            if torch.cuda.is_available():
                stack.enter_context(torch.autocast("cuda", dtype=dtype))
        yield


@contextmanager
def no_autocast() -> Iterator[None]:
    """Every operation in the block keeps its operands' dtype."""
    with torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
        yield


@contextmanager
def arithmetic(precision: str, *, whole_model: bool, device: torch.device, emulated: bool = True) -> Iterator[None]:
    """This is the context of a forward pass. A GPU gets plain torch, and so does a CPU that is not to emulate one."""
    dtype = dtype_of(precision)
    if device.type == "cuda" and dtype == torch.bfloat16 and not torch.cuda.is_bf16_supported(False):
        raise InputError(f"{torch.cuda.get_device_name(device)} has no bf16 arithmetic. Use fp16 or fp32.")
    with ExitStack() as stack:
        if dtype == torch.float32:
            stack.enter_context(no_autocast())
        elif device.type == "cpu" and emulated:
            stack.enter_context(emulate(dtype, cast=not whole_model))
        else:
            stack.enter_context(torch.autocast(device.type, dtype=dtype, enabled=not whole_model))
        yield


def at_least_fp32(tensor: Tensor) -> Tensor:
    """Unlike `.float()`, this keeps fp64, in which the tests compare each fix with the original."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def in_fp32(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Calls it with autocast off and its half arguments widened. Recipes and remedies both keep a part in fp32 so."""
    with no_autocast():
        return function(*recast(args, HALF_DTYPES, torch.float32), **recast(kwargs, HALF_DTYPES, torch.float32))


def weights_dtype(model: nn.Module) -> torch.dtype:
    """Returns half only if most of the weights are."""
    sizes: Counter[torch.dtype] = Counter()
    for weight in model.parameters():
        sizes[weight.dtype] += weight.numel() * weight.is_floating_point()
    return max(+sizes, key=sizes.__getitem__, default=torch.float32)
