"""A step's gradient in any precision, with the same random draws in each, and the cosine between two."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from nanbench.diagnosis.reruns import Rerun
from nanbench.torch_compat.dtypes import HALF_DTYPES
from nanbench.torch_compat.nested import recast
from nanbench.torch_compat.patches import wrap
from nanbench.torch_compat.private import TorchDispatchMode
from nanbench.tracing.calls import Call
from nanbench.tracing.state import is_finite

_SCALE_STEP = 16
_LOWEST_SCALE = 2**-12
Gradient = dict[str, Tensor]  # by parameter, unscaled and in fp32


class Probe(Protocol):
    """This is set up on a model for one step, to look at its passes."""

    def __call__(self, model: nn.Module, scale: float, /) -> AbstractContextManager[None]: ...


class _SameDraws(TorchDispatchMode):
    """What a seed gives depends on the dtype, for noise everywhere and for dropout on a GPU. So all are fp32's."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        call = Call(func, args, kwargs or {})
        if torch.Tag.nondeterministic_seeded not in func.tags or "attention" in call.name or "rnn" in call.name:
            return func(*args, **call.kwargs)
        half = call.kwargs.get("dtype") or next((tensor.dtype for tensor in call.operands), None)
        if half not in HALF_DTYPES:
            return func(*args, **call.kwargs)
        wide = {name: torch.float32 if name == "dtype" else value for name, value in call.kwargs.items()}
        result = func(*recast(args, HALF_DTYPES, torch.float32), **wide)
        if call.written:
            return call.written[0].copy_(result)
        return recast(result, {torch.float32}, half)


@contextmanager
def _without_attention_dropout() -> Iterator[None]:
    """On a GPU, half and fp32 attention take different kernels, whose masks differ, and every later mask with them."""

    def without_dropout(stock: Any) -> Any:
        def attend(
            query: Tensor,
            key: Tensor,
            value: Tensor,
            attn_mask: Any = None,
            dropout_p: float = 0,
            *args: Any,
            **kwargs: Any,
        ) -> Tensor:
            return stock(query, key, value, attn_mask, dropout_p if query.is_cpu else 0.0, *args, **kwargs)

        return attend

    with ExitStack() as stack:
        wrap(stack, "torch.nn.functional:scaled_dot_product_attention", without_dropout)
        yield


def gradient_of(reruns: Sequence[Rerun], probe: Probe | None = None) -> Gradient | None:
    """Sums it over the steps. A scale that overflows is lowered, as a scaler would. Returns None if none is finite."""
    total: Gradient = {}
    for rerun in reruns:
        while True:
            with (
                rerun.staged() as (model, batch),
                _SameDraws(),
                _without_attention_dropout(),
                probe(model, rerun.loss_scale) if probe else nullcontext(),
            ):
                if not is_finite(rerun.passes(model, batch)):
                    return None
                own = {name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None}
            if all(map(is_finite, own.values())):
                break
            if rerun.precision != "fp16" or rerun.loss_scale <= _LOWEST_SCALE:
                return None
            rerun = replace(rerun, loss_scale=rerun.loss_scale / _SCALE_STEP)
        while own:
            name, part = own.popitem()
            part = part.to_dense().float().div_(rerun.loss_scale)
            total[name] = total[name].add_(part) if name in total else part
    return dict(reversed(total.items()))


@dataclass(frozen=True)
class Overlap:
    """This is what a cosine is made of, which adds up over parameters."""

    product: float = 0
    own_square: float = 0
    true_square: float = 0

    @classmethod
    def total(cls, parts: Iterable["Overlap"]) -> "Overlap":
        return cls(
            *map(math.fsum, zip(*((part.product, part.own_square, part.true_square) for part in parts), strict=True))
        )

    @property
    def cosine(self) -> float:
        """It is 0 if only one of the two vanishes, as when all of it underflows."""
        if not (self.own_square and self.true_square):
            return float(self.own_square == self.true_square)
        return self.product / math.sqrt(self.own_square * self.true_square)


def overlaps(own: Gradient, true: Gradient) -> dict[str, Overlap]:
    found = {}
    for name in true | own:
        zeros = torch.zeros_like(true[name] if name in true else own[name])
        left, right = (gradient.get(name, zeros).flatten().double() for gradient in (own, true))
        found[name] = Overlap(float(left @ right), float(left @ left), float(right @ right))
    return found


def cosine(own: Gradient | None, true: Gradient) -> float:
    if own is None:
        return math.nan
    return Overlap.total(overlaps(own, true).values()).cosine
