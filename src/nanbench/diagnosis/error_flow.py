"""Following rounding error through a model: its size at each module's border, in the order of crossing."""

from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from nanbench.torch_compat.nested import tensors_in

_SAMPLED = 4096  # elements of each tensor
Border = tuple[str, str, int]  # "in" or "out", the module, and which of its calls


def _sample(tensor: Tensor) -> Tensor:
    flat = tensor.detach().flatten()
    return flat[:: len(flat) // _SAMPLED | 1].to("cpu", torch.float64, copy=True).nan_to_num(0, 0, 0)


def _error(own: Tensor | None, true: Tensor | None) -> float | None:
    if own is None or true is None or own.shape != true.shape:
        return None
    if not true.any():
        return None
    return float((own - true).norm() / true.norm())


class Crossings:
    """This is a sample of the first tensor that crosses each border, and of its gradient."""

    def __init__(self) -> None:
        self.values: dict[Border, Tensor] = {}
        self.gradients: dict[Border, Tensor] = {}
        self._calls: Counter[tuple[str, str]] = Counter()

    @contextmanager
    def __call__(self, model: nn.Module, scale: float) -> Iterator[None]:
        for table in (self.values, self.gradients, self._calls):
            table.clear()
        with ExitStack() as hooks:
            for name, module in model.named_modules():
                if not isinstance(module, torch.jit.ScriptModule):
                    enter, leave = (partial(self._cross, side, name, scale) for side in ("in", "out"))
                    hooks.enter_context(module.register_forward_pre_hook(enter, with_kwargs=True))
                    hooks.enter_context(module.register_forward_hook(leave))
            yield

    def _cross(self, side: str, name: str, scale: float, module: nn.Module, first: Any, second: Any) -> None:
        crossing = tensors_in((first, second) if side == "in" else second)
        border = side, name, self._calls[side, name]
        self._calls[side, name] += 1
        tensor = next((tensor for tensor in crossing if tensor.is_floating_point()), None)
        if tensor is not None:
            self.values[border] = _sample(tensor)
            if tensor.requires_grad:
                tensor.register_hook(lambda gradient: self.gradients.__setitem__(border, _sample(gradient) / scale))


def jumps(own: Crossings, true: Crossings) -> dict[str, float]:
    """Returns how far the relative error rose in each module's own code, above all that came before it there."""
    found: dict[str, float] = {}
    passes = (
        ("in", list(true.values), own.values, true.values),
        ("out", list(true.values)[::-1], own.gradients, true.gradients),
    )
    for opening, borders, these, those in passes:
        running: list[tuple[str, float]] = [("", 0)]  # each with the largest error that it has met
        for border in borders:
            (name, before) = running[-1]
            error = _error(these.get(border), those.get(border))
            if error is not None:
                found[name] = max(found.get(name, 0), error - before)
            level = before if error is None else error
            if border[0] == opening:
                running[-1:] = [(name, max(before, level)), (border[1], level)]
            elif name == border[1] and len(running) > 1:
                running[-2:] = [(running[-2][0], max(running[-2][1], level))]
    return dict(sorted(found.items(), key=lambda item: -item[1]))
