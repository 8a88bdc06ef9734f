"""Gradients that are clipped while a GradScaler's factor is still in them."""

import math
from dataclasses import dataclass

from nanbench.detectors.detector import Clipping, Detector, Notice, Place, number

_MOST_LOOKS = 32  # each waits for the device


@dataclass(frozen=True)
class ClippedWhileScaled(Notice):
    kind, stage = "lost_update", "clip"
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
    _looks = 0

    def clipped(self, clipping: Clipping) -> None:
        if clipping.scale is None or self._looks >= _MOST_LOOKS or clipping.limit == math.inf:
            return
        self._looks += 1
        norm, scale = float(clipping.norm), float(clipping.scale)
        # A script that knows of the scale multiplies its limit by it.
        if clipping.limit < norm < math.inf and clipping.limit < scale / 64:
            self._looks = _MOST_LOOKS
            self.run.tell(ClippedWhileScaled(Place(clipping.location, "clip_grad_norm_"), clipping.limit, scale))
