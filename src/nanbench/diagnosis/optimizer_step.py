"""Failures between the backward pass and the next forward one: in clipping, and in the optimizer's step."""

from collections import defaultdict
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from nanbench.diagnosis.diagnosed import DiagnosedFailure
from nanbench.diagnosis.mechanisms import dtype_name
from nanbench.diagnosis.replaying import unnoticed
from nanbench.diagnosis.tracer import Origin, Tracer
from nanbench.findings.diagnosis import Diagnosis
from nanbench.remedies.kinds import UsePrecision
from nanbench.remedies.plans import Plan
from nanbench.torch_compat.dtypes import HALF_DTYPES
from nanbench.tracing.models import Models
from nanbench.tracing.state import is_finite


def _step_again(optimizer: Any, weight: Tensor, dtype: torch.dtype) -> tuple[bool, Origin | None]:
    """Steps on a copy of one weight, with what the step corrupted made zero. The moments are those that it left."""

    def healed(value: Any) -> Any:
        is_moment = isinstance(value, Tensor) and value.is_floating_point() and value.shape == weight.shape
        if is_moment:
            return value.detach().to(dtype).nan_to_num(0, 0, 0)
        if isinstance(value, Tensor):
            return value.clone()
        return value

    twin = object.__new__(type(optimizer))
    copy = healed(weight).requires_grad_()
    copy.grad = healed(weight.grad)
    group = next(group for group in optimizer.param_groups if any(weight is other for other in group["params"]))
    plain = {name: False for name in ("foreach", "fused") if name in group}
    state = defaultdict(dict, {copy: {name: healed(value) for name, value in optimizer.state[weight].items()}})
    own: dict[str, Any] = {
        name: {} if name.endswith("_hooks") else value for name, value in vars(optimizer).items() if name != "step"
    }
    vars(twin).update(own, param_groups=[group | plain | {"params": [copy]}], state=state)
    with Tracer() as tracer:
        twin.step()
    return is_finite(copy), tracer.first_origin([copy.detach()])


def of_step(optimizer: Any, weight: Tensor, location: str | None) -> Diagnosis:
    """Diagnoses a weight that was finite before the step, as its gradient was."""
    models = Models([], [weight])
    name = next((models.split(name)[1] for name, each in models.whole.named_parameters() if each is weight), "")
    kind = type(optimizer).__name__
    origin = None
    fails_in_fp32 = None if weight.dtype in HALF_DTYPES else True
    with unnoticed(), suppress(Exception):  # an optimizer may keep its state where a copy cannot follow
        origin = _step_again(optimizer, weight, weight.dtype)[1]
        if origin:
            fails_in_fp32 = not _step_again(optimizer, weight, torch.float32)[0]
    explanation = f"{kind} makes {name or 'a weight'} non-finite from a finite gradient."
    explanation += f" {origin.mechanism.sentence}" if origin else ""
    advice = None
    epsilon = optimizer.defaults.get("eps")
    if isinstance(epsilon, int | float) and torch.tensor(float(epsilon)).to(weight.dtype) == 0:
        explanation += f" Its eps of {epsilon:g} is 0 in {dtype_name(weight.dtype)}."
        advice = (
            "Keep the weights in fp32 and use autocast, or raise eps to 1e-4." if epsilon else "Give it an eps above 0."
        )
    # An optimizer of the user's own has a line inside it.
    inner = origin and not type(optimizer).__module__.startswith("torch.") and origin.site.location
    remedies = [str(UsePrecision("fp32"))] if fails_in_fp32 is False else []
    return Diagnosis(
        ok=False,
        precision=dtype_name(weight.dtype),
        explanation=explanation.strip(),
        phase="optimizer",
        module=name.rpartition(".")[0] or None,
        op=origin.site.op if origin else f"{kind}.step",
        location=inner or location,
        spoilt="weights",
        fails_in_fp32=fails_in_fp32,
        remedies=remedies,
        advice=advice,
    )


def of_unskipped(overflow: DiagnosedFailure, clipped_at: str | None) -> DiagnosedFailure:
    """Turns the diagnosis of an overflow under the loss scale into that of the step which was taken on it."""
    diagnosis = overflow.diagnosis
    if clipped_at is None:
        why = f"{diagnosis.explanation} But here nothing skips it, and the optimizer steps."
        advice = "Skip the update if a gradient is not finite, as a GradScaler does."
        return replace(overflow, diagnosis=replace(diagnosis, explanation=why, advice=advice), plan=Plan())
    why = (
        "A gradient overflowed under the loss scale, as is usual. Their norm is then inf, and clipping multiplies "
        "by max_norm / inf = 0. That turns each Inf into NaN, which a test for Inf misses, and the optimizer steps."
    )
    advice = "Skip the update whenever the norm that clipping returns is not finite."
    diagnosis = replace(diagnosis, phase="clip", op="clip_grad_norm_", module=None, location=clipped_at)
    return replace(overflow, stage="clip", diagnosis=replace(diagnosis, explanation=why, advice=advice), plan=Plan())


def of_zeroing_clip(dtype: torch.dtype, location: str | None) -> Diagnosis:
    return Diagnosis(
        ok=False,
        precision=dtype_name(dtype),
        explanation=f"Every gradient is finite, but their norm overflows {dtype_name(dtype)}. Clipping then multiplies "
        "them by max_norm / inf = 0, and the update is lost.",
        phase="clip",
        op="clip_grad_norm_",
        location=location,
        spoilt="gradient norm",
        fails_in_fp32=dtype != torch.float16,
        advice="Unscale the gradients before clipping, and take their norm in a wider dtype.",
    )
