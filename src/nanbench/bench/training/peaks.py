"""The largest values in a forward pass, which say how near a run came to fp16's limit."""

import fnmatch
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from nanbench.bench.models.gauge import Gauge
from nanbench.errors import InputError


@contextmanager
def largest_values(modules: Iterable[nn.Module]) -> Iterator[dict[str, Tensor]]:
    """Fills in the largest finite size at each gauge, and as `activation`, out of any linear layer or convolution."""
    peaks: dict[str, Tensor] = {}

    def read(name: str, _module: nn.Module, _inputs: Any, output: Tensor) -> None:
        if output.numel():
            peak = output.detach().abs().nan_to_num_(0, 0).max().double()  # left on its device, so that nothing waits
            peaks[name] = peak.maximum(peaks.get(name, peak))

    with ExitStack() as hooks:
        for module in modules:
            if isinstance(module, Gauge | nn.Linear | nn.Conv1d | nn.Conv2d):
                name = module.name if isinstance(module, Gauge) else "activation"
                hooks.enter_context(module.register_forward_hook(partial(read, name)))
        yield peaks


class Drift:
    """This measures how far some weights have moved from their first values, as a root mean square."""

    def __init__(self, model: nn.Module, masters: list[Tensor], patterns: dict[str, str]) -> None:
        weights = dict(zip((name for name, _ in model.named_parameters()), masters, strict=True))
        self._groups = {
            curve: [weights[name] for name in fnmatch.filter(weights, pattern)] for curve, pattern in patterns.items()
        }
        empty = [patterns[curve] for curve, group in self._groups.items() if not group]
        if empty:
            raise InputError(f'"drift": no weight of this model has a name like "{empty[0]}".')
        self._first = self._values()

    def _values(self) -> dict[str, Tensor]:
        return {
            curve: torch.cat([weight.detach().flatten() for weight in group]) for curve, group in self._groups.items()
        }

    def read(self) -> dict[str, float]:
        return {
            curve: float((now - self._first[curve]).square().mean().sqrt()) for curve, now in self._values().items()
        }
