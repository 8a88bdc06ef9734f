"""Adam with stochastic rounding, by the library torchao."""

import torch
from torch import Tensor
from torchao.optim import _AdamW

from nanbench.bench.config.schema import Optimiser
from nanbench.bench.seeds import seed_torch


class StochasticAdam(_AdamW):
    """It rounds each new weight up or down at random, so that a small step is right on average.

    Like torch's fused Adam, it takes no step while `found_inf` is set.
    """

    found_inf: Tensor

    def __init__(self, weights: list[Tensor], settings: Optimiser, seed: int) -> None:
        super().__init__(
            weights,
            lr=settings.learning_rate,
            betas=settings.betas,
            eps=settings.epsilon,
            weight_decay=settings.weight_decay,
            bf16_stochastic_round=True,
        )
        self.is_adamw = settings.kind == "adamw"
        self._seed = seed

    def step(self) -> None:
        if self.found_inf:
            return
        (group,) = self.param_groups
        group["lr"] = torch.tensor(group["lr"])
        # Every rank must round alike, or their weights would drift apart.
        steps_taken = sum(int(state["step"]) for state in self.state.values())
        seed_torch(group["params"][0].device, self._seed, "rounding", steps_taken)
        # Compiled code would need a C++ compiler, and would draw other numbers.
        with torch.compiler.set_stance("force_eager"):
            super().step()
