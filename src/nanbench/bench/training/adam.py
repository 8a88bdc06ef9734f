"""torch's fused Adam kernel, called directly.

Any `torch.optim` class imports the compiler, which is a third of a short cell's start-up. The steps and the saved state
are those of `torch.optim.Adam` and `AdamW`.
"""

from typing import Any

import torch
from torch import Tensor

from nanbench.bench.config.schema import Optimiser


class Adam:
    def __init__(self, weights: list[Tensor], settings: Optimiser) -> None:
        self._weights, self._settings = weights, settings
        self._state: dict[int, dict[str, Tensor]] = {}

    @torch.no_grad()
    def step(self, rate: float) -> None:
        """A weight without a gradient is passed over, and its count of steps stands still."""
        used = {number: weight for number, weight in enumerate(self._weights) if weight.grad is not None}
        if not used:
            return
        for number in used.keys() - self._state.keys():
            self._state[number] = _fresh_state(used[number])
        steps, means, squares = (
            [self._state[number][name] for number in used] for name in ("step", "exp_avg", "exp_avg_sq")
        )
        settings, gradients = self._settings, [weight.grad for weight in used.values()]
        kernel: Any = torch._fused_adamw_ if settings.kind == "adamw" else torch._fused_adam_
        betas = dict(zip(("beta1", "beta2"), settings.betas, strict=True))
        options = {"lr": rate, **betas, "eps": settings.epsilon, "weight_decay": settings.weight_decay}
        torch._foreach_add_(steps, 1)
        kernel(list(used.values()), gradients, means, squares, [], steps, **options, amsgrad=False, maximize=False)

    def state_dict(self) -> dict[str, Any]:
        return {"state": self._state}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self._state = {
            number: {name: fresh.copy_(state[name]) for name, fresh in _fresh_state(self._weights[number]).items()}
            for number, state in saved["state"].items()
        }


def _fresh_state(weight: Tensor) -> dict[str, Tensor]:
    step = torch.zeros((), dtype=torch.float32, device=weight.device)
    return {"step": step, "exp_avg": torch.zeros_like(weight), "exp_avg_sq": torch.zeros_like(weight)}
