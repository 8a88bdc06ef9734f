"""The largest values in a forward pass, which say how near a run came to fp16's limit."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn

from nanbench.bench.models.gauge import Gauge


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
