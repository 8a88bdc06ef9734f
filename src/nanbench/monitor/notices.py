"""Putting a detector's notice, and the diagnosis of a failure, into the words of a finding."""

from dataclasses import replace

from nanbench.detectors.detector import Notice
from nanbench.findings.diagnosis import Diagnosis
from nanbench.findings.finding import Finding
from nanbench.monitor.inquiry import Case
from nanbench.monitor.models import Models
from nanbench.monitor.ranks import own_rank
from nanbench.remedies.kinds import LeaveOutSamples
from nanbench.remedies.remedy import Remedy


def case_of_notice(notice: Notice, models: Models, precision: str) -> Case:
    place = notice.place
    diagnosis = Diagnosis(
        ok=False,
        precision=precision,
        explanation=notice.explanation(),
        module=models.name_of(place.module, place.weight),
        op=place.op,
        location=place.location,
        fails_in_fp32=notice.fails_in_fp32,
        advice=notice.advice(),
    )
    return Case(notice.stage, diagnosis, models, notice.kind)


def finding_of(case: Case, step: int) -> Finding:
    """With each name as its own model has it."""
    diagnosis, model = case.diagnosis, None

    def sentence(cure: Remedy) -> str:
        if not isinstance(cure, LeaveOutSamples):
            return str(cure)
        return (
            cure.naming(case.samples)
            if case.samples
            else f"{cure.naming(cure.samples)} of the batch, counted by its rows"
        )

    if case.models:
        model, module = case.models.split(diagnosis.module or "")
        parts = [case.models.in_own_names(cure) for cure in diagnosis.cures]
        cures = [some[0][1] for some in parts if len(some) == 1 and some[0][0] in (None, model)]
        own = None if diagnosis.module is None else module or model or ""
        remedies = list(map(sentence, cures)) if diagnosis.cures else diagnosis.remedies
        diagnosis = replace(diagnosis, module=own, cures=cures, remedies=remedies)
    return Finding(step, case.kind, case.stage, diagnosis, list(case.samples), own_rank(), model)
