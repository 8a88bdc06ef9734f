"""From the numbers of each pass to the history of the updates, and to the curves of the report."""

import math
from collections import defaultdict
from statistics import fmean

from nanbench.detectors.detector import Run
from nanbench.detectors.history import Curve, Measures
from nanbench.detectors.observations import MeasuredPass


class Recording:
    """A factor that no scaler applied is part of the loss, until it changes as only a loss scale does."""

    def __init__(self, run: Run) -> None:
        self.curves: dict[str, Curve] = defaultdict(Curve)
        self.weights_norm = math.nan
        self.has_scaler = False
        self._run = run
        self._losses: list[float] = []
        self._norm = math.nan
        self._scale = math.nan
        self._factor: tuple[float, bool] | None = None  # of the last pass, and whether that overflowed

    def add_pass(self, measured: MeasuredPass) -> None:
        scale = measured.scale
        norm = math.hypot(*measured.norms) if measured.norms else math.nan
        if measured.backward.start:
            self._run.history.loss_location = measured.backward.start.loss_location
        if scale is not None and not self.has_scaler:
            self._judge_factor(measured, scale)
        if scale is None or not self.has_scaler:
            self._losses.append(measured.loss * (scale or 1))
            self._norm = norm
        else:
            self._losses.append(measured.loss)
            self._norm = norm / scale if scale else math.nan
            self._scale = scale
            self._run.history.add_scale(scale)

    def _judge_factor(self, measured: MeasuredPass, factor: float) -> None:
        before, had_overflowed = self._factor or (factor, False)
        self._factor = factor, bool(measured.bad) or (had_overflowed and factor == before)
        if not measured.backward.is_scale_a_guess:
            self.has_scaler = True
        elif before and ((had_overflowed and factor < before) or factor == 2 * before):
            self.has_scaler = True
            self._unscale(before)

    def _unscale(self, scale: float) -> None:
        """All that was recorded so far has the scale in it."""
        self._run.history.unscale(scale)
        self._losses = [loss / scale for loss in self._losses]
        for name in ("loss", "gradient norm"):
            self.curves[name].divide(scale)

    def end_update(self, step: int, rate: float, size: int, *, is_recorded: bool) -> bool:
        """Returns whether the history has one more update."""
        losses = self._losses
        self._losses = []
        if not (is_recorded and losses):
            return False
        loss = fmean(losses) if all(map(math.isfinite, losses)) else math.nan
        for name, value in (("loss", loss), ("gradient norm", self._norm), ("loss scale", self._scale)):
            self.curves[name].add(step, value)
        if math.isfinite(loss):
            self._run.history.add(Measures(step, loss, self._norm, rate, size, self.weights_norm))
        return math.isfinite(loss)
