"""A CTC loss whose `zero_infinity` hides that no alignment fits."""

from dataclasses import dataclass

from torch import Tensor

from nanbench.detectors.detector import Detector
from nanbench.detectors.failure import FiniteFailure
from nanbench.tracing.operations import Operation

_SAMPLES_IN_A_ROW = 3  # one batch of short clips is ordinary


@dataclass(frozen=True)
class CtcZeroed(FiniteFailure):
    """The loss of some samples is zero, as they have more labels than frames."""

    kind = "lost_update"
    stage = "forward"
    zeroed: int
    size: int

    def explanation(self) -> str:
        return (
            f"ctc_loss is infinite for {self.zeroed} of {self.size} samples, and is zeroed by zero_infinity=True. "
            "They give no gradient. Their transcripts need more frames than their inputs have."
        )

    def advice(self) -> str:
        return "Check the lengths that are passed. Subsample less, or use longer units."


class ZeroedCtc(Detector):
    """This counts the zeroed samples of each sampled CTC loss."""

    _found: CtcZeroed | None = None
    _in_a_row = 0

    def observe(self, operation: Operation) -> None:
        if operation.call.name in ("ctc_loss", "cudnn_ctc_loss") and operation.call.by_name.get("zero_infinity"):
            losses = operation.result[0]
            zeroed = int(losses.isinf().sum())
            if 2 * zeroed > len(losses):
                self._found = CtcZeroed(operation.place, zeroed, len(losses))

    def sampled(self, loss: Tensor | None) -> None:
        found = self._found
        self._found = None
        self._in_a_row = self._in_a_row + 1 if found else 0
        if found and self._in_a_row == _SAMPLES_IN_A_ROW:
            self.run.tell(found)
        elif found and self._in_a_row < _SAMPLES_IN_A_ROW:
            self.run.ask_for_sample(4)
