"""The one type of failure. A detector makes it from what it saw, and it knows how to get its own diagnosis."""

from dataclasses import dataclass, field, replace
from typing import ClassVar, TypeVar

from torch import nn

from nanbench.capture.tape import Node
from nanbench.diagnosis.diagnosed import DiagnosedFailure
from nanbench.diagnosis.triage import Triage
from nanbench.findings.diagnosis import Diagnosis
from nanbench.findings.finding import Kind, Stage
from nanbench.tracing.operations import Place

F = TypeVar("F", bound="Failure")


@dataclass(frozen=True)
class Failure:
    """A subclass adds its evidence as fields."""

    kind: ClassVar[Kind] = "nonfinite"
    spoils_update: ClassVar[bool] = True  # the update in hand must not be taken
    step: int = field(default=0, kw_only=True)  # `Run.tell` fills it in
    models: tuple[nn.Module, ...] = field(default=(), kw_only=True)

    @property
    def calls(self) -> list[Node]:
        """These are the calls of a model that failed."""
        return []

    def waiting(self: F) -> F:
        """Gives one that keeps its models alive while it waits to be told, as the script may end first."""
        return replace(self, models=tuple(module for call in self.calls for module in call.modules))

    def diagnose(self, triage: Triage) -> DiagnosedFailure | None:
        """It gives None if a replay shows that nothing is wrong."""
        raise NotImplementedError


@dataclass(frozen=True)
class FiniteFailure(Failure):
    """This is a failure that stays finite. Its evidence is its diagnosis, so it needs no replay."""

    stage: ClassVar[Stage]
    fails_in_fp32: ClassVar[bool | None] = True
    spoils_update = False
    place: Place

    def explanation(self) -> str:
        raise NotImplementedError

    def advice(self) -> str:
        raise NotImplementedError

    def diagnose(self, triage: Triage) -> DiagnosedFailure:
        models = triage.models(triage.recent_calls)
        diagnosis = Diagnosis(
            ok=False,
            precision=triage.precision,
            explanation=self.explanation(),
            module=models.name_of(self.place.module, self.place.weight),
            op=self.place.op,
            location=self.place.location,
            fails_in_fp32=self.fails_in_fp32,
            advice=self.advice(),
        )
        return DiagnosedFailure(self.stage, diagnosis, models, self.kind)

    def with_remedy(self, diagnosed: DiagnosedFailure, triage: Triage) -> DiagnosedFailure:
        """A subclass may try one on a replay. It is asked once, when the failure is new."""
        return diagnosed


def number(value: float) -> str:
    if 100 <= abs(value) < 1e7:
        return f"{value:,.0f}"
    return f"{value:.3g}"
