"""Gradients that do not carry the loss scale, so that unscaling leaves almost nothing."""

import math
from dataclasses import dataclass

from nanbench.capture import events
from nanbench.capture.backward import BackwardPass
from nanbench.detectors.detector import Detector, Run
from nanbench.detectors.failure import Failure, FiniteFailure, number
from nanbench.detectors.observations import MeasuredPass
from nanbench.diagnosis.diagnosed import DiagnosedFailure
from nanbench.diagnosis.ignored_scale import ignored_scale
from nanbench.diagnosis.triage import Triage
from nanbench.tracing.operations import Place

_PASSES_CHECKED = 4
_TINY = 2e-3  # of the loss. A model that has not begun to learn has a far larger gradient
_LEAST_SCALE = 64


@dataclass(frozen=True)
class TinyGradients(Failure):
    """The gradients are far too small for the loss scale that they should carry."""

    kind = "lost_update"
    spoils_update = False
    backward: BackwardPass
    scale: float

    def diagnose(self, triage: Triage) -> DiagnosedFailure | None:
        replay = triage.replay_of_pass(self.backward)
        try:
            with triage.opened(replay, 1) as rerun:
                diagnosis = ignored_scale(rerun, self.scale)
        except Exception:  # it cannot be run again, and small gradients alone prove nothing
            return None
        if not diagnosis:
            return None
        return DiagnosedFailure("backward", diagnosis, replay.models, self.kind)


@dataclass(frozen=True)
class NeverScaled(FiniteFailure):
    """The scaler unscales gradients of a loss that it never scaled."""

    kind = "lost_update"
    stage = "backward"
    scale: float

    def explanation(self) -> str:
        return f"The loss is not scaled, but the scaler divides its gradients by {number(self.scale)}."

    def advice(self) -> str:
        return "Call scaler.scale(loss).backward()."


class IgnoredScale(Detector):
    """This holds the gradients' size against the loss scale."""

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._passes = 0
        self._unscaled: tuple[float, Place] | None = None  # the last pass's norm over its loss, if it had no scale

    def measured(self, measured: MeasuredPass) -> None:
        self._unscaled = None
        backward = measured.backward
        if (
            self._passes >= _PASSES_CHECKED
            or measured.bad
            or not (backward.start and 0 < abs(measured.loss) < math.inf)
        ):
            return
        self._passes += 1
        share = math.hypot(*measured.norms) / abs(measured.loss)
        if measured.scale is None:
            self._unscaled = share, Place(backward.start.output.node.location, "backward")
        elif _is_tiny(share, measured.scale) and not backward.is_scale_a_guess:
            self._passes = _PASSES_CHECKED
            self.run.tell(TinyGradients(backward, measured.scale))

    def hear(self, event: events.Event) -> None:
        if self._unscaled and isinstance(event, events.StepStarts) and event.scale is not None:
            share, place = self._unscaled
            self._unscaled = None
            if _is_tiny(share, float(event.scale)):
                self._passes = _PASSES_CHECKED
                self.run.tell(NeverScaled(place, float(event.scale)))


def _is_tiny(share: float, scale: float) -> bool:
    return scale >= _LEAST_SCALE and 0 < share / scale < _TINY
