"""The weights that the optimiser steps."""

import torch
from torch import Tensor, nn

from nanbench.torch_compat import private


class MasterWeights:
    """These are the model's own fp32 weights, and fp32 copies of its half ones, as fairseq keeps them.

    Without `copied`, the half weights are stepped themselves.
    """

    def __init__(self, model: nn.Module, *, copied: bool = True) -> None:
        self._working = list(model.parameters())
        self.weights: list[Tensor] = [
            weight.detach().float() if copied and weight.dtype != torch.float32 else weight for weight in self._working
        ]
        self._copies = [
            (own, master) for own, master in zip(self._working, self.weights, strict=True) if own is not master
        ]

    def take_gradients(self) -> None:
        """Moves the gradients to fp32. Unscale them only there, where small ones survive."""
        for own, master in self._copies:
            master.grad = None if own.grad is None else own.grad.float()

    @torch.no_grad()
    def round_into_model(self, *, every: bool = False) -> None:
        """By default it takes only those with a gradient: a later phase may need the others untouched."""
        pairs = [(own, master) for own, master in self._copies if every or master.grad is not None]
        if pairs:
            private.foreach_copy([own for own, _ in pairs], [master for _, master in pairs])

    def clear_gradients(self) -> None:
        for weight in self._working:
            weight.grad = None
        for _, master in self._copies:
            master.grad = None

    @torch.no_grad()
    def set_weights(self, values: list[Tensor]) -> None:
        for own, master, value in zip(self._working, self.weights, values, strict=True):
            master.copy_(value)
            own.copy_(value)

    def state_dict(self) -> list[Tensor]:
        return [master for _, master in self._copies]
