"""Adam with Kahan summation, by the library optimi."""

import optimi
import torch
from torch import Tensor

from nanbench.bench.config.schema import Optimiser


class KahanAdam(optimi.Adam):
    """It keeps what rounding took from each step, and adds that to the next.

    Like torch's fused Adam, it takes no step while `found_inf` is set, and all that it remembers is in `state`.
    """

    found_inf: Tensor

    def __init__(self, weights: list[Tensor], settings: Optimiser) -> None:
        super().__init__(
            weights,
            lr=settings.learning_rate,
            betas=settings.betas,
            weight_decay=settings.weight_decay,
            eps=settings.epsilon,
            decouple_wd=settings.kind == "adamw",
            kahan_sum=True,
            triton=False,
        )

    def step(self) -> None:
        if self.found_inf:
            return
        (group,) = self.param_groups
        steps_taken = max((int(state["step"]) for state in self.state.values()), default=0)
        for weight in group["params"]:
            if weight.grad is not None:
                state = self.state[weight]
                # A fork brings its parent's moments, which optimi would set to zero.
                for name in {"exp_avg", "exp_avg_sq", "kahan_comp"} - state.keys():
                    state[name] = torch.zeros_like(weight)
                state["step"] = torch.tensor(steps_taken + 1.0)
        group.update(setup=True, step=torch.tensor(steps_taken))
        super().step()
