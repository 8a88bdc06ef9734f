"""Telling a loss scaler's normal skip from a fault, by what was seen and without running anything again."""

import math
from collections.abc import Sequence

from nanbench.precision.scaling import SUNK_SCALE

_MOST_IN_A_ROW = 32  # more than any scaler needs to come down from its first scale
_ORDINARY = 4  # times the recent loss


class Skips:
    """An overflow leaves an Inf in some gradient, and a lower scale ends it. A 0 / 0 leaves only NaN, at any scale."""

    def __init__(self) -> None:
        self.in_a_row = 0
        self._passed_at = 1.0  # the scale of the last update that was finite
        self._doubts, self._next_doubt = 0, 1

    def passed(self, scale: float) -> None:
        self.in_a_row, self._passed_at = 0, scale

    def is_in_doubt(self, scale: float, norms: Sequence[float], loss: float, usual_loss: float) -> bool:
        """Of one more skip. One that is in doubt is replayed."""
        self.in_a_row += 1
        is_ordinary = math.isfinite(loss) and not abs(loss) > _ORDINARY * abs(usual_loss)
        is_singular = is_ordinary and scale <= self._passed_at and math.inf not in norms
        if not (is_singular or scale <= SUNK_SCALE or self.in_a_row >= _MOST_IN_A_ROW):
            return False
        self._doubts += 1
        return self._doubts >= self._next_doubt or scale <= SUNK_SCALE

    def proved_normal(self) -> None:
        self._next_doubt = 8 * self._doubts
