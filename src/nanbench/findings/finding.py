"""One finding of the watch, as it is stored and printed."""

import re
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from nanbench.findings.diagnosis import Diagnosis, labelled
from nanbench.remedies.kinds import EditSource

Kind = Literal["nonfinite", "growth", "inaccurate", "lost_update", "diverged"]
Stage = Literal["input", "forward", "backward", "clip", "optimizer", "state", "evaluation", "stall"]
Cause = tuple[str | None, str | None, str]
_FAILURES = {
    "input": "a non-finite value comes in with the data",
    "forward": "the forward pass fails",
    "backward": "the backward pass makes a gradient non-finite",
    "clip": "the gradients are corrupted between the backward pass and the step",
    "optimizer": "the optimizer's step makes a weight non-finite",
    "state": "the model's own state is not finite",
    "evaluation": "evaluation fails",
    "stall": "the gradients underflow, so the update moves little or nothing",
}
_WARNINGS = {
    "growth": "a value keeps growing",
    "inaccurate": "the run is finite, but far from what fp32 computes",
    "lost_update": "updates are lost or distorted",
    "diverged": "the run has diverged",
}


def mend_text(words: str) -> str:
    """Its lines after the first are code, which must not be wrapped."""
    sentence, *code = words.split("\n")
    return "\n    ".join([labelled("--mend", sentence), *code])


def cause_of(location: str | None, op: str | None, module: str | None) -> Cause:
    """One line that fails in several layers is one cause."""
    return location, op, re.sub(r"\b\d+\b", "*", module or "")


@dataclass(frozen=True)
class Finding:
    """This is a diagnosis, with the update at which the watch made it and what was done about it."""

    step: int  # the update, counted from 1 with the skipped ones
    kind: Kind
    stage: Stage
    diagnosis: Diagnosis
    samples: list[int | str] = field(default_factory=list)  # ids, or else places in the data set, or else in the batch
    rank: int | None = None
    model: str | None = None  # its class, in a run that has several
    mended: str | None = None  # what --mend did, or why it did nothing
    was_mended: bool = False
    incident: str | None = None  # its folder, beside findings.json

    @property
    def has_cause(self) -> bool:
        return self.kind != "nonfinite" or self.diagnosis.phase is not None

    @property
    def is_failure(self) -> bool:
        """Any other finding is a warning."""
        return self.kind == "nonfinite" or self.stage == "stall"

    @property
    def cause(self) -> Cause:
        return cause_of(self.diagnosis.location, self.diagnosis.op, self.diagnosis.module)

    @property
    def identity(self) -> tuple[object, ...]:
        """A cause that fails again after its mend is a finding of its own."""
        return self.kind, self.cause, self.was_mended and self.is_failure

    def to_dict(self) -> dict[str, Any]:
        own = {name: value for name, value in vars(self).items() if name != "diagnosis"}
        stored = {name: value for name, value in self.diagnosis.to_dict().items() if name != "ok"}
        return own | stored | {"rows": self.diagnosis.samples, "samples": self.samples}

    @classmethod
    def from_dict(cls, stored: dict[str, Any], where: object) -> "Finding":
        diagnosis = Diagnosis.from_dict(stored | {"ok": False, "samples": stored["rows"]}, where)
        kind = stored.get("kind", "lost_update" if stored["stage"] == "stall" else "nonfinite")
        if (
            stored["stage"] not in _FAILURES
            or kind not in ("nonfinite", *_WARNINGS)
            or not isinstance(stored["step"], int)
        ):
            raise TypeError
        others = {
            name: stored[name] for name in ("rank", "model", "mended", "was_mended", "incident") if name in stored
        }
        return cls(stored["step"], kind, stored["stage"], diagnosis, stored["samples"], **others)

    @property
    def heading(self) -> str:
        if not self.has_cause:
            return f"a non-finite value reached the {self.diagnosis.spoilt}"
        if self.is_failure:
            return _FAILURES[self.stage]
        return _WARNINGS[self.kind]

    @property
    def shown_diagnosis(self) -> Diagnosis:
        """Where a mend gives its own line to paste, the remedy's would only repeat it."""
        if "\n" not in (self.mended or ""):
            return self.diagnosis
        edits = [remedy for remedy in self.diagnosis.cures[:1] if isinstance(remedy, EditSource)]
        return replace(self.diagnosis, cures=[*edits])

    def __str__(self) -> str:
        where = f"step {self.step}"
        if self.rank is not None:
            where += f", rank {self.rank}"
        heading = f"nanbench, {where}, in {self.diagnosis.precision}: {self.heading}."
        report = self.shown_diagnosis.report(heading, self.samples, self.model)
        if self.mended:
            return f"{report}\n{mend_text(self.mended)}"
        return report
