"""One of torch's operations with its arguments, which can be run again on other values."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from nanbench.precision.emulation import widened
from nanbench.torch_compat import private
from nanbench.torch_compat.dtypes import HALF_DTYPES
from nanbench.torch_compat.nested import map_tensors, recast, tensors_in
from nanbench.tracing.sites import op_name

PRODUCTS = frozenset(("mm", "addmm", "bmm", "baddbmm", "mv", "addmv", "convolution", "convolution_backward"))
_SUMMED_IN_FP32 = PRODUCTS | {"embedding_dense_backward", "col2im"}
# Their results hold whatever was in memory.
_UNINITIALISED = ("empty", "new_empty", "resize", "set_")
# Batch norm writes to these, though its schema does not say so.
_RUNNING_STATISTICS = ("running_mean", "running_var")


def is_real_or_complex(tensor: Tensor) -> bool:
    is_plain = tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_meta)
    return is_plain and (tensor.is_floating_point() or tensor.is_complex()) and tensor.element_size() > 1


def real_view(tensor: Tensor) -> Tensor:
    if tensor.is_complex():
        return torch.view_as_real(tensor.conj() if tensor.is_conj() else tensor)
    return tensor


def clone_in_place(tensor: Tensor) -> Tensor:
    """Returns a copy with the same strides. Fused attention refuses a mask whose rows are no longer aligned."""
    if not (is_real_or_complex(tensor) and tensor.numel()) or tensor.is_contiguous() or tensor.is_conj():
        return tensor.clone()
    extent = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.as_strided((extent,), (1,)).clone().as_strided(tensor.shape, tensor.stride())


@dataclass(frozen=True)
class Call:
    """This is one operation as a dispatch mode saw it."""

    op: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @cached_property
    def name(self) -> str:
        return op_name(self.op)

    @cached_property
    def operands(self) -> list[Tensor]:
        return tensors_in((self.args, self.kwargs))

    @property
    def computes(self) -> bool:
        """It is false where no new value arises, as for a view."""
        aliases = (
            self.op.is_view or self.name in ("unsafe_view", "unsafe_split") or torch.Tag.inplace_view in self.op.tags
        )
        return not (aliases or self.name.startswith(_UNINITIALISED))

    @property
    def is_fused_attention(self) -> bool:
        return self.name.startswith("scaled_dot_product") and "backward" not in self.name

    @property
    def allocates(self) -> bool:
        return self.name.startswith(_UNINITIALISED[:2])

    @cached_property
    def by_name(self) -> dict[str, Any]:
        return (
            dict(zip((argument.name for argument in private.arguments_of(self.op)), self.args, strict=False))
            | self.kwargs
        )

    @cached_property
    def written(self) -> list[Tensor]:
        schema = private.arguments_of(self.op)
        given = self.by_name
        names = [argument.name for argument in schema if argument.alias_info and argument.alias_info.is_write]
        # SyncBatchNorm's kernels have no `training` argument, and are called only in training.
        if (given.get("training") and "backward" not in self.name) or self.name.startswith("batch_norm_gather_stats"):
            names += _RUNNING_STATISTICS
        return tensors_in([given.get(name) for name in dict.fromkeys(names)])

    @property
    def has_infinite_constant(self) -> bool:
        return any(isinstance(value, float) and math.isinf(value) for value in (*self.args, *self.kwargs.values()))

    def run(self) -> Any:
        if self.name == "layer_norm_backward" and self.operands[0].is_cpu and self.operands[0].dtype in HALF_DTYPES:
            # Its mean and spread may be fp32 already, which `widened` would take for a mixed call.
            results = self.op(*recast(self.args, HALF_DTYPES, torch.float32))
            like = (self.by_name[name] for name in ("input", "weight", "bias"))
            return tuple(made if made is None else made.to(own.dtype) for made, own in zip(results, like, strict=True))
        if self.name in _SUMMED_IN_FP32 and not self.written and self.operands[0].is_cpu:
            return widened(self.op, self.args, self.kwargs)
        return self.op(*self.args, **self.kwargs)

    def outputs(self, result: Any) -> list[Tensor]:
        """Returns what it returned or wrote to, as real tensors."""
        if self.is_fused_attention:  # its other results are padded with infinities
            result = result[0]
        unique = {id(tensor): tensor for tensor in (*tensors_in(result), *self.written)}
        return [real_view(tensor) for tensor in unique.values() if is_real_or_complex(tensor)]

    def with_tensors(self, change: Callable[[Tensor], Tensor]) -> "Call":
        return Call(self.op, map_tensors(change, self.args), map_tensors(change, self.kwargs))

    def in_dtype(self, dtype: torch.dtype) -> "Call":
        """Returns the call for operands that have been widened.

        CUDA's softmax names its dtypes in other arguments than `dtype`.
        """

        def wide(name: str, value: Any) -> Any:
            is_narrower = isinstance(value, torch.dtype) and value.is_floating_point and value.itemsize < dtype.itemsize
            if is_narrower:
                return dtype
            return False if name == "half_to_float" else value

        values = [wide(name, value) for name, value in self.by_name.items()]
        return Call(
            self.op, tuple(values[: len(self.args)]), dict(zip(self.kwargs, values[len(self.args) :], strict=True))
        )

    def rerun(self, like: list[Tensor]) -> list[Tensor] | None:
        """Returns the outputs, leaving the random state alone.

        Returns None if it refuses these values or gives other shapes.
        """
        try:
            with torch.random.fork_rng({tensor.device for tensor in self.operands if tensor.is_cuda}):
                outputs = self.outputs(self.run())
        except RuntimeError:
            return None
        if [output.shape for output in outputs] == [output.shape for output in like]:
            return outputs
        return None
