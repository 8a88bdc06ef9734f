"""A step that is taken on non-finite gradients, or that makes a weight non-finite from finite ones."""

from dataclasses import dataclass

from torch import Tensor

from nanbench.capture import events
from nanbench.capture.backward import BackwardPass
from nanbench.capture.provenance import TensorOrigin
from nanbench.capture.tape import Node
from nanbench.detectors.detector import Detector, Run
from nanbench.detectors.failure import Failure
from nanbench.detectors.observations import Stepped, weights_of
from nanbench.diagnosis import optimizer_step
from nanbench.diagnosis.diagnosed import DiagnosedFailure
from nanbench.diagnosis.origins import with_maker
from nanbench.diagnosis.triage import Triage
from nanbench.findings.diagnosis import Diagnosis
from nanbench.remedies.plans import Plan
from nanbench.tracing.state import is_finite


@dataclass(frozen=True)
class UnskippedOverflow(Failure):
    """The scale's overflow is no fault. Stepping on it is."""

    backward: BackwardPass
    clipped_at: str | None  # the line of a clipping that turned each Inf into NaN

    @property
    def calls(self) -> list[Node]:
        return self.backward.calls

    def diagnose(self, triage: Triage) -> DiagnosedFailure:
        other_fault = triage.of_doubtful_skip(self.backward)
        if other_fault:
            return other_fault
        return optimizer_step.of_unskipped(triage.of_overflow(self.backward), self.clipped_at)


@dataclass(frozen=True)
class ChangedGradients(Failure):
    """The gradients were finite after the backward pass, and are not at the step."""

    origin: TensorOrigin

    def diagnose(self, triage: Triage) -> DiagnosedFailure:
        why = "The backward pass gives finite gradients, but by the step they are not."
        diagnosis = with_maker(Diagnosis(False, triage.precision, why, "clip", spoilt="gradients"), self.origin)
        return DiagnosedFailure("clip", diagnosis, plan=Plan())


@dataclass(frozen=True)
class SpoiltWeight(Failure):
    """The optimizer's step has made a weight non-finite."""

    spoils_update = False  # it has been taken
    stepped: Stepped
    weight: Tensor
    origin: TensorOrigin | None  # if the script itself wrote the weight

    def diagnose(self, triage: Triage) -> DiagnosedFailure:
        if self.origin:
            diagnosis = Diagnosis(False, triage.precision, "A weight is not finite.", "state", spoilt="weights")
            return DiagnosedFailure("state", with_maker(diagnosis, self.origin))
        found = optimizer_step.of_step(self.stepped.optimizer, self.weight, self.stepped.location)
        return DiagnosedFailure("optimizer", found)


class SpoiltStep(Detector):
    """This checks the gradients before each step, and the weights after it."""

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._clip: events.Clip | None = None

    def hear(self, event: events.Event) -> None:
        if isinstance(event, events.BackwardStarts):
            self._clip = None
        elif isinstance(event, events.Clip):
            self._clip = event
        elif isinstance(event, events.StepStarts) and not (event.is_guarded or self.run.is_wrecked):
            self._check([weight.grad for weight in weights_of(event.optimizer) if weight.grad is not None])

    def _check(self, gradients: list[Tensor]) -> None:
        update = self.run.update
        if update.skipped and (bad := [each for each in gradients if not is_finite(each)]):
            clip = self._clip
            has_hidden_inf = clip and clip.norm.isinf().any() and not any(each.isinf().any() for each in bad)
            self.run.tell(UnskippedOverflow(update.skipped, clip.location if clip and has_hidden_inf else None))
        elif update.is_clean:
            origin = self.run.provenance.first_at_fault(gradients)
            if origin and not origin.is_uninitialised and not all(map(is_finite, gradients)):
                self.run.tell(ChangedGradients(origin))

    def weights_spoilt(self, step: Stepped, weights: list[Tensor]) -> None:
        origin = self.run.provenance.first_at_fault(weights[:1])
        self.run.tell(SpoiltWeight(step, weights[0], origin, step=step.number))
