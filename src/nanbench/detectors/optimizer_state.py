"""An optimizer whose second moment underflows in fp16, so that it divides by its epsilon alone."""

from dataclasses import dataclass

import torch
from torch import Tensor

from nanbench.detectors.detector import Detector
from nanbench.detectors.failure import FiniteFailure
from nanbench.detectors.observations import Stepped, weights_of
from nanbench.tracing.operations import Place
from nanbench.tracing.state import values_of

_CHECKED_AT = (4, 64, 1024)
_SECOND_MOMENTS = ("exp_avg_sq", "square_avg", "sum")


@dataclass(frozen=True)
class StateUnderflows(FiniteFailure):
    """Much of the second moment is zero, although its gradients are not."""

    kind = "lost_update"
    stage = "optimizer"
    fails_in_fp32 = False
    share: float

    def explanation(self) -> str:
        return (
            f"The optimizer's state underflows in fp16: its mean of squared gradients is zero for {self.share:.0%} of "
            "the weights that have a gradient. It divides by that, so its steps are far too large."
        )

    def advice(self) -> str:
        return "Keep the weights in fp32 and use autocast, or give the optimizer fp32 master weights."


class OptimizerState(Detector):
    """This looks at the moments of an optimizer that holds them in fp16."""

    def stepped(self, step: Stepped) -> None:
        counts = []
        for weight in weights_of(step.optimizer) if step.number in _CHECKED_AT else ():
            moments = map(step.optimizer.state.get(weight, {}).get, _SECOND_MOMENTS)
            for moment in (each for each in moments if isinstance(each, Tensor) and each.dtype == torch.float16):
                if weight.grad is not None and not weight.grad.is_sparse and moment.shape == weight.shape:
                    moving = values_of(weight.grad) != 0
                    counts.append(torch.stack([(moving & (values_of(moment) == 0)).sum(), moving.sum()]).cpu())
        lost, moving_count = torch.stack(counts).sum(0).tolist() if counts else (0, 0)
        if 2 * lost > moving_count:
            place = Place(step.location, f"{type(step.optimizer).__name__}.step")
            self.run.tell(StateUnderflows(place, lost / moving_count))
