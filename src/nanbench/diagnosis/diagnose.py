"""`nanbench.diagnose`: trace one step, then experiment on it."""

from dataclasses import replace
from typing import Any

from torch import nn

from nanbench.diagnosis.experiments import fails_on_the_same_draws, guilty_samples, highest_safe_scale, working_remedies
from nanbench.diagnosis.mechanisms import UNUSED_BRANCH
from nanbench.diagnosis.reruns import Ending, LossFunction, Rerun
from nanbench.diagnosis.underflow import underflow
from nanbench.findings.diagnosis import Diagnosis
from nanbench.tracing.exceptions import first_line, symptom_of
from nanbench.tracing.sites import Site


def diagnose(
    model: nn.Module,
    loss_fn: LossFunction,
    batch: Any,
    precision: str = "fp16",
    *,
    loss_scale: float = 1,
    whole_model: bool | None = None,
) -> Diagnosis:
    """Runs `loss_fn(model, batch)` and its backward pass, and says where a non-finite value came from.

    Half precision is applied by autocast, or to the whole model if its weights are half; `whole_model` overrides
    that. Weights, buffers, gradients and the random state are left as they were found.
    """
    rerun = Rerun.of(model, loss_fn, batch, precision, loss_scale, whole_model)
    return examine(rerun)


def examine(rerun: Rerun, *, may_underflow: bool = False) -> Diagnosis:
    ending = rerun.run(traced=True)
    if ending.spoilt:
        return investigate(rerun, ending)
    finite = f"The loss ({ending.loss:.4g}), the gradients and the buffers are finite."
    stall = underflow(rerun) if ending.stands_still or may_underflow else None
    return stall or Diagnosis(ok=True, precision=rerun.precision, explanation=finite)


def investigate(rerun: Rerun, ending: Ending) -> Diagnosis:
    """`ending` is that of a traced run which failed."""
    origin = ending.origin
    precision = rerun.precision
    loss_scale = rerun.loss_scale
    if ending.error:
        rerun = replace(rerun, symptom=symptom_of(ending.error))
    phase = "backward" if ending.spoilt == "gradients" else "forward"
    site = origin.site if origin else Site(phase, "")
    explanation = (
        origin.mechanism.sentence
        if origin
        else "It was made outside torch's operations, as by NumPy or a custom kernel."
    )
    in_fp32 = rerun.in_fp32.trial()
    fails_in_fp32 = None if in_fp32.obstacle else in_fp32.failed
    overflow = bool(origin and origin.mechanism.overflow)
    if in_fp32.passed and not overflow and fails_on_the_same_draws(rerun):
        fails_in_fp32 = True
    elif in_fp32.passed and not overflow:
        explanation += f" In fp32 it gets other operands: rounding to {precision} made them so."
    advice = origin.mechanism.advice if origin else None
    if ending.error:
        explanation += f" That raises {first_line(ending.error)}"
    elif ending.spoilt == "gradients" and site.phase == "forward":
        explanation += " The forward pass drops that value, but the backward pass meets it again."
        advice = f"{advice} {UNUSED_BRANCH}" if overflow else UNUSED_BRANCH
    scale = highest_safe_scale(rerun) if site.phase == "backward" and overflow else None
    if scale and loss_scale > 1:
        explanation += (
            f" The loss scale of {loss_scale:g} is too high; a scaler skips such an update, and that is no fault."
        )
    if not scale:  # an overflow that the scaler would skip must not make a true remedy look useless
        rerun = replace(rerun, loss_scale=min(loss_scale, 1))
    # Stand-ins change the gradients, so a fault that shows in the forward pass is judged there.
    samples = []
    if not scale and site.phase != "state":
        needs_backward = ending.spoilt == "gradients" or site.phase == "backward"
        samples = guilty_samples(replace(rerun, backward=rerun.backward and needs_backward))
    cures = list(working_remedies(rerun, origin, samples, scale, fails_in_fp32))
    return Diagnosis(
        ok=False,
        precision=precision,
        explanation=explanation,
        phase=site.phase,
        module=site.module,
        op=site.op,
        location=site.location,
        spoilt=ending.spoilt,
        samples=samples,
        fails_in_fp32=fails_in_fp32,
        remedies=list(map(str, cures)),
        cures=cures,
        advice=advice,
        replay="failed",
    )
