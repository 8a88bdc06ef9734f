"""Gradients that are clipped while a GradScaler's factor is still in them."""

import math
from dataclasses import dataclass

from nanbench.detectors.detector import Detector
from nanbench.detectors.failure import FiniteFailure, number
from nanbench.detectors.observations import MeasuredClip
from nanbench.tracing.operations import Place


@dataclass(frozen=True)
class ClippedWhileScaled(FiniteFailure):
    """The clip's limit was applied to gradients that were still scaled."""

    kind = "lost_update"
    stage = "clip"
    limit: float
    scale: float

    def explanation(self) -> str:
        return (
            f"The gradients are clipped to {number(self.limit)} while they still hold the loss scale of "
            f"{number(self.scale)}. The scaler unscales them afterwards, so they end up that many times too small."
        )

    def advice(self) -> str:
        return "Call scaler.unscale_(optimizer) before this line."


class ScaledClipping(Detector):
    """This checks at each clip whether the scaler has unscaled the gradients."""

    _is_told = False

    def clipped(self, clip: MeasuredClip) -> None:
        if clip.scale is None or self._is_told:
            return
        # A script that knows of the scale multiplies its limit by it.
        if clip.limit < clip.norm < math.inf and clip.limit < clip.scale / 64:
            self._is_told = True
            place = Place(clip.location, "clip_grad_norm_")
            self.run.tell(ClippedWhileScaled(place, clip.limit, clip.scale, step=clip.step))
