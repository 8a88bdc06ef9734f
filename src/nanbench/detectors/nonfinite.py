"""A backward pass whose loss, gradients or buffers are not finite, and a loss that the script found so and left."""

import math
from dataclasses import dataclass

from nanbench.capture import events
from nanbench.capture.backward import BackwardPass, depends_on_scale
from nanbench.capture.tape import Node, Output
from nanbench.detectors.detector import Detector, Run
from nanbench.detectors.failure import Failure
from nanbench.detectors.observations import MeasuredPass
from nanbench.diagnosis.diagnosed import DiagnosedFailure
from nanbench.diagnosis.triage import Triage
from nanbench.torch_compat.nested import scalar

_MOST_LINES = 256


@dataclass(frozen=True)
class FailedPass(Failure):
    """A backward pass ended with a value that is not finite."""

    backward: BackwardPass
    spoilt: str

    @property
    def calls(self) -> list[Node]:
        return self.backward.calls

    def diagnose(self, triage: Triage) -> DiagnosedFailure:
        return triage.of_pass(self.backward, self.spoilt)


@dataclass(frozen=True)
class AbandonedLoss(Failure):
    """The script read a loss that is not finite, and took no backward pass from it."""

    spoils_update = False  # the script has taken no backward pass on it
    loss: Output

    @property
    def calls(self) -> list[Node]:
        return [node for node in self.loss.node.ancestry() if node.is_model_call]

    def diagnose(self, triage: Triage) -> DiagnosedFailure:
        return triage.of_output(self.loss, "loss")


class NonFinite(Detector):
    """This tells of each non-finite value that no loss scaler is there to absorb."""

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._read: AbandonedLoss | None = None  # unless a backward pass follows
        self._lines_of_loss: set[str | None] = set()

    def measured(self, measured: MeasuredPass) -> None:
        backward = measured.backward
        nodes = backward.start.nodes if backward.start else []
        if len(self._lines_of_loss) < _MOST_LINES:
            self._lines_of_loss.update(node.location for node in nodes)
        if not (math.isfinite(measured.loss) or (measured.scale is not None and depends_on_scale(nodes))):
            self.run.tell(FailedPass(backward, "loss"))
        elif measured.bad and not measured.is_skip:
            self.run.tell(FailedPass(backward, "gradients"))
        elif measured.has_spoilt_buffers:
            self.run.tell(FailedPass(backward, "buffers"))

    def hear(self, event: events.Event) -> None:
        if isinstance(event, events.Read) and not self._read and self._is_a_failed_loss(event):
            self._read = AbandonedLoss(event.output, step=self.run.step).waiting()
        elif isinstance(event, events.BackwardStarts):
            self._read = None
        elif self._read and isinstance(event, events.NewPass | events.StepStarts | events.Exit):
            self.run.tell(self._read)
            self._read = None

    def _is_a_failed_loss(self, read: events.Read) -> bool:
        """A number is a loss if its line has led to a backward pass before. Any other is a metric."""
        node = read.output.node
        is_loss = read.value.requires_grad and (node.location in self._lines_of_loss or not self._lines_of_loss)
        if not is_loss or math.isfinite(scalar(read.value.reshape(()))):
            return False
        nodes = node.ancestry()
        is_sharded = any(each.ranks and each.ranks.is_sharded for each in nodes)  # its backward pass will show it
        return not (is_sharded or depends_on_scale(nodes))
