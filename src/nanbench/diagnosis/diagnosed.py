"""A failure with its diagnosis, and the finding that is stored of it."""

from dataclasses import dataclass, replace

from nanbench.capture.ranks import own_rank
from nanbench.capture.samples import Name
from nanbench.diagnosis.incidents import Incident
from nanbench.findings.diagnosis import Diagnosis
from nanbench.findings.finding import Finding, Kind, Stage
from nanbench.remedies.kinds import DropBias, EditSource, LeaveOutSamples
from nanbench.remedies.plans import Plan
from nanbench.remedies.remedy import Remedy
from nanbench.tracing.models import Models


@dataclass(frozen=True)
class DiagnosedFailure:
    """Its names are those in `models.whole`."""

    stage: Stage
    diagnosis: Diagnosis
    models: Models | None = None
    kind: Kind = "nonfinite"
    samples: tuple[Name, ...] = ()
    plan: Plan | None = None  # with which the run could go on
    follows: bool = False  # it was handed down from before this update
    attribute: str | None = None  # the plain tensor that handed it down
    incident: Incident | None = None
    origin: object = None  # the same for each failure of one cause
    is_repeat: bool = False  # of a cause that is known, so it was only traced

    def with_sentence(self, sentence: str) -> "DiagnosedFailure":
        explanation = f"{self.diagnosis.explanation} {sentence}"
        return replace(self, diagnosis=replace(self.diagnosis, explanation=explanation))

    def with_edit(self, edit: EditSource | None) -> "DiagnosedFailure":
        """An exact remedy, which keeps the function and costs nothing, stays before it."""
        if edit is None:
            return self
        cures = sorted([edit, *self.diagnosis.cures], key=lambda remedy: not isinstance(remedy, DropBias))
        return replace(self, diagnosis=replace(self.diagnosis, cures=cures, remedies=list(map(str, cures))))

    def to_finding(self, step: int) -> Finding:
        """Each name becomes the one that its own model has."""
        diagnosis = self.diagnosis
        model = None
        if self.models:
            model, module = self.models.split(diagnosis.module or "")
            parts = [remedy.by_model(self.models.split) for remedy in diagnosis.cures]
            cures = [some[0][1] for some in parts if len(some) == 1 and some[0][0] in (None, model)]
            own = None if diagnosis.module is None else module or model or ""
            remedies = list(map(self._sentence, cures)) if diagnosis.cures else diagnosis.remedies
            diagnosis = replace(diagnosis, module=own, cures=cures, remedies=remedies)
        return Finding(step, self.kind, self.stage, diagnosis, list(self.samples), own_rank(), model)

    def _sentence(self, remedy: Remedy) -> str:
        if not isinstance(remedy, LeaveOutSamples):
            return str(remedy)
        if self.samples:
            return remedy.naming(self.samples)
        return f"{remedy.naming(remedy.samples)} of the batch, counted by its rows"
