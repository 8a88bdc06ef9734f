"""Keeping only the advice and the remedies that apply to the run in hand."""

from dataclasses import replace

from nanbench.diagnosis.mechanisms import LOWER_THE_SCALE
from nanbench.diagnosis.underflow import USE_A_SCALER
from nanbench.findings.diagnosis import Diagnosis
from nanbench.remedies.kinds import LowerLossScale, RaiseLossScale

_WITHOUT_A_SCALE = (
    "The gradient itself is too large for this dtype. Keep this part in fp32, or bound it where it grows."
)
_WITH_A_SCALER = "Let the scaler start higher, or grow sooner."


def for_this_run(diagnosis: Diagnosis, *, has_scaler: bool) -> Diagnosis:
    advice = diagnosis.advice or ""
    if has_scaler:
        return replace(diagnosis, advice=advice.replace(USE_A_SCALER, _WITH_A_SCALER) or None)
    cures = [remedy for remedy in diagnosis.cures if not isinstance(remedy, LowerLossScale | RaiseLossScale)]
    advice = advice.replace(LOWER_THE_SCALE, _WITHOUT_A_SCALE)
    return replace(diagnosis, cures=cures, remedies=list(map(str, cures)), advice=advice or None)
