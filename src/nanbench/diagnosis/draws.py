"""The failing step's own dropout and noise, in every rerun of it."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nanbench.torch_compat.dtypes import HALF_DTYPES
from nanbench.torch_compat.private import TorchDispatchMode
from nanbench.tracing.calls import Call

# These draw a mask or noise, and their result depends on no value of the step's.
_PURE_DRAWS = ("bernoulli_", "normal_", "uniform_", "exponential_", "rand", "randn", "rand_like", "randn_like")


class _Draw(NamedTuple):
    """This is what one random operation gave."""

    name: str
    dtype: torch.dtype
    values: Tensor


class Draws:
    """What a seed gives depends on the dtype: noise everywhere, and dropout on a GPU.

    So a failure that needs one mask could pass in fp32 by luck. The traced run's half-precision draws are kept, by
    their place among the step's draws, and later runs get them too.
    """

    def __init__(self) -> None:
        self._kept: dict[int, _Draw] | None = None

    def held(self, *, record: bool) -> AbstractContextManager[Any]:
        if record and self._kept is None:
            self._kept = {}
            return _Holding(self._kept, is_recording=True)
        if self._kept:
            return _Holding(self._kept, is_recording=False)
        return nullcontext()


class _Holding(TorchDispatchMode):
    """This mode shows each random operation to the draws, which keep its result or replace it."""

    def __init__(self, kept: dict[int, _Draw], *, is_recording: bool) -> None:
        super().__init__()
        self._kept = kept
        self._is_recording = is_recording
        self._count = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if torch.Tag.nondeterministic_seeded not in func.tags:
            return result
        call = Call(func, args, kwargs or {})
        if call.name != "dropout" and call.name not in _PURE_DRAWS:
            return result
        self._count += 1
        output, drawn = result if call.name == "dropout" else (result, result)
        if self._is_recording and output.dtype in HALF_DTYPES:
            self._kept[self._count] = _Draw(call.name, output.dtype, drawn.clone())
        kept = self._kept.get(self._count)
        if kept is None or kept.dtype == output.dtype or (kept.name, kept.values.shape) != (call.name, drawn.shape):
            return result
        if call.name == "dropout":
            return args[0] * kept.values / ((1 - args[1]) or 1), kept.values.clone()
        return output.copy_(kept.values)
