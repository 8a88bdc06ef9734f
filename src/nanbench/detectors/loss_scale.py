"""Telling a loss scaler's normal skip from a fault.

An overflow leaves an Inf in some gradient, and a lower scale ends it. A 0 / 0 leaves only NaN, at any scale.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

from nanbench.capture import events
from nanbench.capture.backward import BackwardPass
from nanbench.capture.tape import Node
from nanbench.detectors.detector import Detector, Run
from nanbench.detectors.failure import Failure
from nanbench.detectors.observations import VANISHED_SCALE, MeasuredPass
from nanbench.diagnosis.diagnosed import DiagnosedFailure
from nanbench.diagnosis.experiments import LOWEST_SCALE
from nanbench.diagnosis.triage import Triage
from nanbench.precision.scaling import SUNK_SCALE

_MOST_IN_A_ROW = 32  # more than any scaler needs to come down from its first scale
_AT_THE_END = 3  # skips in a row, which the run leaves no time to tell
_ORDINARY = 4  # times the recent loss


@dataclass(frozen=True)
class DoubtfulSkip(Failure):
    """An update was skipped, and a lower scale may not help."""

    backward: BackwardPass
    is_certain: bool  # no scaler skips so long, or sinks so low, without a fault
    proved_normal: Callable[[], None]

    @property
    def calls(self) -> list[Node]:
        return self.backward.calls

    def diagnose(self, triage: Triage) -> DiagnosedFailure | None:
        found = triage.of_doubtful_skip(self.backward)
        if found and (self.is_certain or found.diagnosis.replay != "could_not_run"):
            return found
        self.proved_normal()
        return None


class LossScale(Detector):
    """This follows the scaler's skips, and has a doubtful one tried at a lower scale."""

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._passes = 0
        self._in_a_row = 0
        self._passed_at = 1.0  # the scale of the last pass that was finite
        self._doubts = 0
        self._next_doubt = 1
        self._unexamined: DoubtfulSkip | None = None  # the last pass, if it ended a row of skips

    def measured(self, measured: MeasuredPass) -> None:
        self._passes += 1
        self._unexamined = None
        scale = measured.scale
        if scale is None or scale < VANISHED_SCALE or not math.isfinite(measured.loss):
            return
        if not measured.bad:
            self._in_a_row = 0
            self._passed_at = scale
            return
        self._in_a_row += 1
        is_certain = scale <= LOWEST_SCALE or self._in_a_row >= 2 * _MOST_IN_A_ROW
        skip = DoubtfulSkip(measured.backward, is_certain, self._proved_normal, step=self.run.step)
        if self._is_in_doubt(measured, scale):
            self.run.tell(skip)
        elif self._in_a_row >= min(_AT_THE_END, self._passes):
            self._unexamined = skip.waiting()

    def _is_in_doubt(self, measured: MeasuredPass, scale: float) -> bool:
        is_ordinary = not abs(measured.loss) > _ORDINARY * abs(self.run.history.level)
        is_singular = is_ordinary and scale <= self._passed_at and math.inf not in measured.norms
        if not (is_singular or scale <= SUNK_SCALE or self._in_a_row >= _MOST_IN_A_ROW):
            return False
        self._doubts += 1
        return self._doubts >= self._next_doubt or scale <= SUNK_SCALE or self._in_a_row == 2 * _MOST_IN_A_ROW

    def _proved_normal(self) -> None:
        self._next_doubt = 8 * self._doubts

    def hear(self, event: events.Event) -> None:
        if isinstance(event, events.Exit) and self._unexamined:
            self.run.tell(self._unexamined)
            self._unexamined = None
