"""The one verdict on a run, with its evidence and one next step. It is a function of the findings."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from nanbench.findings.diagnosis import labelled, operation_words
from nanbench.findings.finding import Finding
from nanbench.remedies.kinds import EditSource, UsePrecision

Cause = Literal["data", "divergence", "precision", "code", "unknown"]
_HEADINGS: dict[Cause, str] = {
    "data": "the data is at fault",
    "divergence": "the training has diverged",
    "precision": "the precision is at fault",
    "code": "the code is at fault",
    "unknown": "the cause is not known",
}
_IN_FP32 = {True: "fp32 would not help.", False: "It does not happen in fp32."}


@dataclass(frozen=True)
class Verdict:
    """`findings` are the places, counted from 0, of those that it accounts for. The first gave it."""

    cause: Cause
    evidence: list[str]
    next_step: str
    findings: list[int]

    @property
    def heading(self) -> str:
        return _HEADINGS[self.cause]

    @property
    def facts(self) -> list[tuple[str, str]]:
        return [("evidence", " ".join(self.evidence)), ("next", self.next_step)]

    def __str__(self) -> str:
        rows = [labelled(label, text) for label, text in self.facts]
        return "\n".join([f"nanbench's verdict: {self.heading}.", *rows])


def cause_of(finding: Finding) -> Cause:
    if finding.kind == "diverged":
        return "divergence"
    if finding.stage == "input":
        return "data"
    if not finding.has_cause or finding.diagnosis.fails_in_fp32 is None:
        return "unknown"
    return "code" if finding.diagnosis.fails_in_fp32 else "precision"


def verdict_on(findings: Sequence[Finding], course: Sequence[str] = ()) -> Verdict | None:
    """The first trouble that was not mended decides. A value that only grows has not failed yet."""
    troubles = [each for each in findings if each.kind != "growth"]
    if not troubles:
        return None
    first = next((each for each in troubles if not each.was_mended and each.has_cause), troubles[0])
    cause = cause_of(first)
    others = [each for each in findings if each is not first and _is_folded(each, first)]
    evidence = [*_evidence(first), *course]
    evidence += [f"{len(others)} more finding(s) have the same cause."] if others else []
    places = [findings.index(each) for each in (first, *others)]
    return Verdict(cause, evidence, _next_step(first, cause), places)


def _is_folded(other: Finding, first: Finding) -> bool:
    if first.kind == "diverged":
        return other.stage != "input"
    if other.kind == "growth":
        return other.diagnosis.location == first.diagnosis.location
    return cause_of(other) == cause_of(first) != "unknown"


def _evidence(finding: Finding) -> list[str]:
    diagnosis = finding.diagnosis
    if finding.kind == "diverged":
        return [diagnosis.explanation]
    where = " at ".join(filter(None, (operation_words(diagnosis.op), diagnosis.location)))
    sentences = [f"At update {finding.step}, {finding.heading}{f' ({where})' if where else ''}."]
    if diagnosis.fails_in_fp32 is not None:
        sentences.append(_IN_FP32[diagnosis.fails_in_fp32])
    return sentences


def _next_step(finding: Finding, cause: Cause) -> str:
    diagnosis = finding.diagnosis
    remedy = diagnosis.cures[0] if diagnosis.cures else None
    sentence = diagnosis.remedies[0] if diagnosis.remedies else None
    if isinstance(remedy, EditSource):
        return f"Change your source, to {sentence}. The change is shown with the finding."
    is_blunt = remedy is None or isinstance(remedy, UsePrecision) or cause == "code" or finding.stage == "clip"
    if sentence and not (is_blunt and diagnosis.advice):
        return f"{sentence[0].upper()}{sentence[1:]}."
    if diagnosis.advice:
        return diagnosis.advice
    if diagnosis.location:
        return f"Look at {diagnosis.location}."
    return "Run it again in fp32 from the last good checkpoint, and see whether it still fails."
