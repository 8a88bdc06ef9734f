"""`nanbench.headroom`: is this healthy model safe in half precision?"""

import json
import math
import warnings
from dataclasses import asdict, dataclass
from statistics import median
from typing import Any

import torch
from torch import nn

from nanbench.diagnosis.batches import copied
from nanbench.diagnosis.guards import allow_recurrent_backward
from nanbench.diagnosis.ranges import ForecastingMeter, ModuleRange
from nanbench.diagnosis.reruns import LossFunction, Rerun, backward_into, convert, scalar_loss
from nanbench.errors import InputError
from nanbench.findings.diagnosis import operation_words
from nanbench.precision.policy import dtype_of, no_autocast, weights_dtype
from nanbench.precision.scaling import SUNK_SCALE
from nanbench.torch_compat.wrappers import eagerly, really_in, unwrapped
from nanbench.tracing.state import is_finite, left_as_found

SAFE_BITS = 1
_SHOWN = 10
_NEARLY_ALL = 0.9


@dataclass(frozen=True)
class Headroom:
    """This says how far each module is from the limits of a dtype."""

    precision: str
    loss_scale: float
    modules: dict[str, ModuleRange]  # the tightest first
    holds: bool | None = True  # whether the step, really run in that precision, is finite; None if it could not run
    obstacle: str | None = None

    @property
    def underflows(self) -> bool:
        """Says whether most modules have nearly all their gradients below the normal numbers."""
        shares = [module.underflow for module in self.modules.values() if module.underflow is not None]
        return bool(shares) and median(shares) > _NEARLY_ALL

    @property
    def bits(self) -> float:
        return min((module.bits for module in self.modules.values()), default=math.inf)

    @property
    def safe(self) -> bool:
        """On this batch, every value could still double, the step is finite, and the gradients survive."""
        return self.bits >= SAFE_BITS and bool(self.holds) and not self.underflows

    def to_json(self) -> str:
        return json.dumps({"safe": self.safe, "bits": self.bits if self.modules else None, **asdict(self)}, indent=1)

    def __str__(self) -> str:
        if self.safe:
            verdict = "Safe"
        elif self.obstacle:
            verdict = "Not shown to be safe"
        else:
            verdict = "Not safe"
        lines = [
            f"{verdict} in {self.precision} on this batch: the tightest module has {self.bits:.1f} bits of headroom."
        ]
        if self.obstacle:
            lines.append(f"The step could not be run in {self.precision}: {self.obstacle}")
        elif not self.holds:
            lines.append(
                f"Run in {self.precision}, the step is not finite at any loss scale. nanbench.diagnose says why."
            )
        if self.underflows:
            lines.append(f"Nearly all gradients underflow at a loss scale of {self.loss_scale:g}.")
        lines.append(
            f"{'bits':>6} {'largest':>10} {'underflow':>10}  module (gradients at a loss scale of {self.loss_scale:g})"
        )
        for name, module in list(self.modules.items())[:_SHOWN]:
            underflow = "" if module.underflow is None else f"{module.underflow:.1%}"
            place = f"{name or '(top level)'}: {operation_words(module.op)}"
            lines.append(f"{module.bits:6.1f} {module.largest:10.4g} {underflow:>10}  {place}")
        return "\n".join(lines)


def headroom(
    model: nn.Module, loss_fn: LossFunction, batch: Any, precision: str = "fp16", *, loss_scale: float = 65536
) -> Headroom:
    """Measures an fp32 pass against the range of `precision` under autocast. The model is left as it was found."""
    model = unwrapped(model)
    meter = ForecastingMeter(dtype_of(precision))
    with left_as_found(model), torch.enable_grad(), no_autocast(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "In CPU autocast")  # activation checkpointing meets our autocast to fp32
        allow_recurrent_backward(model)
        given = batch
        batch = copied(convert(model, given, weights_dtype(model), torch.float32))
        with eagerly(), really_in(torch.float32, keep_enabled=True), meter.measuring(model):
            with meter.forecasting():
                loss = scalar_loss(loss_fn, model, batch)
            if loss.requires_grad:
                backward_into(model, loss * loss_scale)
    if not is_finite(loss):
        raise InputError('The loss is not finite even in fp32. Call nanbench.diagnose(…, precision="fp32") first.')
    # The forecast cannot see all: a region without autocast keeps half operands, and a derivative may be infinite.
    trial = Rerun(model, loss_fn, given, precision, SUNK_SCALE, whole_model=False).trial()
    return Headroom(precision, loss_scale, meter.ranges(), None if trial.obstacle else trial.passed, trial.obstacle)
