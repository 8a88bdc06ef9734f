"""A norm of finite gradients that overflows, so that clipping makes them all zero."""

import math
from dataclasses import dataclass

from nanbench.detectors.detector import Detector
from nanbench.detectors.failure import Failure
from nanbench.detectors.observations import MeasuredClip
from nanbench.diagnosis import optimizer_step
from nanbench.diagnosis.diagnosed import DiagnosedFailure
from nanbench.diagnosis.triage import Triage


@dataclass(frozen=True)
class NormOverflows(Failure):
    """The gradients were finite, but their norm was not."""

    spoils_update = False  # it is lost, but harms nothing
    clip: MeasuredClip

    def diagnose(self, triage: Triage) -> DiagnosedFailure:
        return DiagnosedFailure("clip", optimizer_step.of_zeroing_clip(self.clip.dtype, self.clip.location))


class ZeroingClip(Detector):
    """This reads the norm that each clip returns."""

    def clipped(self, clip: MeasuredClip) -> None:
        if clip.norm == math.inf and clip.were_finite:
            self.run.tell(NormOverflows(clip, step=clip.step))
