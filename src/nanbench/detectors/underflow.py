"""Gradients that are mostly zero in fp16, where an operation of that very pass was seen to round them so."""

from dataclasses import dataclass

import torch
from torch import Tensor

from nanbench.capture.backward import BackwardPass
from nanbench.detectors.detector import Detector, Run
from nanbench.detectors.failure import Failure
from nanbench.detectors.observations import MeasuredPass
from nanbench.diagnosis.diagnosed import DiagnosedFailure
from nanbench.diagnosis.triage import Triage
from nanbench.diagnosis.underflow import flushes
from nanbench.tracing.operations import Operation
from nanbench.tracing.state import values_of

_LEARNED = 0.01  # of the first loss. A batch that the model has learned so well has no gradient to lose


@dataclass(frozen=True)
class GradientsUnderflow(Failure):
    """Most gradients of a pass are zero, which fp32's may not be."""

    kind = "lost_update"
    spoils_update = False
    backward: BackwardPass

    def diagnose(self, triage: Triage) -> DiagnosedFailure | None:
        return triage.of_underflow(self.backward)


class Underflow(Detector):
    """This follows a sampled backward pass, for an operation that rounds its result to zero."""

    follows_backward = True  # in the first update, and after any whose gradients were mostly zero

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._is_in_fp16 = False
        self._has_flushed = False

    def observe(self, operation: Operation) -> None:
        self._is_in_fp16 = self._is_in_fp16 or any(each.dtype == torch.float16 for each in operation.outputs)

    def observe_backward(self, operation: Operation) -> None:
        self._has_flushed = self._has_flushed or flushes(operation.call, operation.result) is not None

    def measured(self, measured: MeasuredPass) -> None:
        is_learned = abs(measured.loss) < _LEARNED * abs(self.run.history.first_loss)
        is_of_interest = measured.gradients and not (measured.bad or is_learned or "lost_update" in self.run.told)
        if self._is_in_fp16 and is_of_interest:
            was_followed = self.follows_backward
            self.follows_backward = _are_mostly_zero(measured.gradients)
            if self.follows_backward and self._has_flushed:
                self.run.tell(GradientsUnderflow(measured.backward))
            elif self.follows_backward and not was_followed:
                self.run.ask_for_sample()
        self._is_in_fp16 = self._has_flushed = False


def _are_mostly_zero(gradients: list[Tensor]) -> bool:
    dense = list(map(values_of, gradients))
    nonzero = sum(torch.stack([each.count_nonzero().cpu() for each in dense]).tolist())
    return 2 * nonzero < sum(each.numel() for each in dense)
