"""An update that failed, with what it takes to run it again."""

from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor, nn

from nanbench.bench.models.system import Batch, Step


@dataclass(frozen=True)
class Failure:
    """This is one phase of an update whose loss or gradients were not finite."""

    batches: list[Batch]
    step: Step
    seed: int
    phase: int
    scale: float
    buffers: list[Tensor]  # as they were before the update
    weights: list[Tensor] | None = None  # None while the model still holds them

    def with_weights_of(self, model: nn.Module) -> Self:
        """Keeps the weights on the host, so that the update can be run again after others."""
        return replace(self, weights=[weight.detach().to("cpu", copy=True) for weight in model.parameters()])

    @torch.no_grad()
    def put_back(self, model: nn.Module) -> None:
        """Gives the model the state in which this update found it."""
        for buffer, before in zip(model.buffers(), self.buffers, strict=True):
            buffer.copy_(before)
        for weight, before in zip(model.parameters(), self.weights or (), strict=bool(self.weights)):
            weight.copy_(before)

    def to_plain(self) -> dict[str, Any]:
        """Gives it in the types that a checkpoint may hold."""
        return vars(self) | {"step": tuple(self.step)}

    @classmethod
    def from_plain(cls, stored: dict[str, Any]) -> Self:
        return replace(cls(**stored), step=Step(*stored["step"]))
