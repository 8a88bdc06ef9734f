"""A model that gets no gradient at all: from the start, or since its loss dropped to nothing."""

from dataclasses import dataclass
from statistics import median

from nanbench.detectors.detector import Detector
from nanbench.detectors.failure import FiniteFailure, number
from nanbench.tracing.operations import Place

_FROM_THE_START = 16  # updates
_SINCE_THE_DROP = 32
_BEFORE_THE_DROP = 8
_NOTHING = 1e-6  # of the loss or the gradient before the drop
_SUBSTANTIAL = 0.05  # of the first loss. A hinge that is learned comes down to zero little by little


@dataclass(frozen=True)
class NoGradient(FiniteFailure):
    """Every gradient has been zero from the start."""

    kind = "lost_update"
    stage = "backward"
    fails_in_fp32 = None
    loss: float

    def explanation(self) -> str:
        return f"Every gradient has been zero in all {_FROM_THE_START} updates, at a loss of {number(self.loss)}."

    def advice(self) -> str:
        return "Look for a mask or a weight that zeroes the loss, and for rounding, argmax or a clamp on its way."


@dataclass(frozen=True)
class LossVanished(FiniteFailure):
    """The loss has dropped to nothing, and the gradients with it."""

    kind = "lost_update"
    stage = "forward"
    fails_in_fp32 = None
    before: float
    began: int

    def explanation(self) -> str:
        return (
            f"The loss dropped from {number(self.before)} to nothing at update {self.began}, and the model has had no "
            "gradient since. That is too sudden to be learning."
        )

    def advice(self) -> str:
        return "Look for what hides a bad loss: nan_to_num, zero_infinity, or a mask that has become empty."


class Standstill(Detector):
    """This counts the updates in a row whose gradients are all zero."""

    def updated(self) -> None:
        history = self.run.history
        if "lost_update" in self.run.told or not history.recent[-1].norm <= _NOTHING * history.first_norm:
            return
        recent = list(history.recent)
        place = Place(history.loss_location)
        if history.count == _FROM_THE_START and all(update.norm == 0 for update in recent):
            self.run.tell(NoGradient(place, recent[-1].loss))
        elif len(recent) >= _SINCE_THE_DROP + _BEFORE_THE_DROP:
            since = recent[-_SINCE_THE_DROP:]
            before = [abs(update.loss) for update in recent[-_SINCE_THE_DROP - _BEFORE_THE_DROP : -_SINCE_THE_DROP]]
            is_nothing = all(abs(update.loss) <= _NOTHING * median(before) for update in since)
            if is_nothing and min(before) > _SUBSTANTIAL * abs(history.first_loss) > 0:
                self.run.tell(LossVanished(place, median(before), since[0].step))
