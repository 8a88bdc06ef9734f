"""The largest values in a forward pass, which say how near a run came to fp16's limit."""

import math
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn

from nanbench.bench.models.gauge import Gauge


@contextmanager
def largest_values(modules: Iterable[nn.Module]) -> Iterator[dict[str, float]]:
    """Fills in the largest finite size at each gauge, and as `activation`, out of any linear layer or convolution."""
    peaks: dict[str, float] = {}

    def read(name: str, _module: nn.Module, _inputs: Any, output: Tensor) -> None:
        if output.numel():
            low, high = map(float, output.detach().aminmax())
            peak = max(high, -low) if math.isfinite(high - low) else float(output.detach().abs().nan_to_num(0, 0).max())
            peaks[name] = max(peaks.get(name, 0.0), peak)

    with ExitStack() as hooks:
        for module in modules:
            if isinstance(module, Gauge | nn.Linear | nn.Conv1d | nn.Conv2d):
                name = module.name if isinstance(module, Gauge) else "activation"
                hooks.enter_context(module.register_forward_hook(partial(read, name)))
        yield peaks
