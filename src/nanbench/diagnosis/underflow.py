"""A failure with no NaN: gradients that round to zero in fp16, so that an update moves nothing."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from nanbench.diagnosis.gradients import Gradient, cosine, gradient_of
from nanbench.diagnosis.reruns import Rerun
from nanbench.findings.diagnosis import Diagnosis
from nanbench.remedies.kinds import RaiseLossScale, UsePrecision
from nanbench.remedies.remedy import Remedy
from nanbench.torch_compat.private import TorchDispatchMode
from nanbench.tracing.calls import Call
from nanbench.tracing.exact import in_fp64
from nanbench.tracing.sites import Site, Sites

_SMALLEST = 2**-24  # fp16's; half of it rounds to zero
_VANISHED = 2**-44  # as behind a saturated softmax, where no loss scale would help
_MOST = 0.5
_SCALER_STEP = 2**16
USE_A_SCALER = "Use a GradScaler, which finds the scale by itself."


def flushes(call: Call, result: Any) -> float | None:
    """Returns the typical value that was lost, if fp16 rounds most of the result, and most of its size, to zero."""
    outputs = [] if call.written else call.outputs(result)
    if not outputs or outputs[0].dtype != torch.float16 or outputs[0].count_nonzero() > _MOST * outputs[0].numel():
        return None
    for exact in in_fp64(call, outputs)[:1]:
        is_mostly_zero = outputs[0].count_nonzero() < (1 - _MOST) * exact.count_nonzero()
        if is_mostly_zero and exact[outputs[0] == 0].norm() > max(exact.norm() / 10, _VANISHED):
            return float(exact[exact != 0].abs().median())
    return None


class _Flush(TorchDispatchMode):
    """This finds the first operation of the backward pass that rounds most of its result to zero."""

    def __init__(self) -> None:
        super().__init__()
        self._sites = Sites()
        self.found: tuple[Site, float] | None = None

    @contextmanager
    def __call__(self, model: nn.Module, scale: float) -> Iterator[None]:
        with self._sites.following(model), self:
            yield

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        call = Call(func, args, kwargs or {})
        site = self._sites.current(func, call.operands)
        result = call.run()
        if site.phase == "backward" and call.computes and not self.found and (typical := flushes(call, result)):
            self.found = site, typical
        return result


def _lost_share(own: Gradient | None, true: Gradient) -> float:
    """Returns the share of fp32's non-zero gradients that are zero here.

    Small ones may go, if the update keeps its way.
    """
    count = sum(int(part.count_nonzero()) for part in true.values())
    if own is None or not count:
        return 0
    lost = {name: int(((own[name] == 0) & (part != 0)).sum()) for name, part in true.items() if name in own}
    if cosine(own, true) > 1 - _MOST:
        return sum(some for name, some in lost.items() if not own[name].any()) / count
    return sum(lost.values()) / count


def underflow(rerun: Rerun) -> Diagnosis | None:
    """Returns none unless fp16 loses most of the gradient that fp32 has."""
    if rerun.precision != "fp16" or not (true := gradient_of([rerun.in_fp32])):
        return None
    flush = _Flush()
    share = _lost_share(gradient_of([rerun], flush), true)
    if share <= _MOST:
        return None
    site, typical = flush.found or (Site("backward", ""), None)
    explanation = f"{share:.0%} of the gradients that fp32 has are zero, at a loss scale of {rerun.loss_scale:g}."
    if typical:
        explanation += (
            f" Where they enter fp16 a typical one is {typical:.2g}, and its smallest number is {_SMALLEST:.2g}."
        )
    higher = rerun.loss_scale * _SCALER_STEP

    def keeps_gradients(other: Rerun) -> bool:
        return other.trial().passed and _lost_share(gradient_of([other]), true) <= _MOST

    cures: list[Remedy] = [UsePrecision("fp32")]
    if keeps_gradients(replace(rerun, loss_scale=higher)):
        cures.insert(0, RaiseLossScale(higher))
    if keeps_gradients(replace(rerun, precision="bf16")):
        cures.append(UsePrecision("bf16"))
    return Diagnosis(
        ok=False,
        precision="fp16",
        explanation=explanation,
        phase="backward",
        module=site.module,
        op=site.op,
        location=site.location,
        spoilt="stall",
        fails_in_fp32=False,
        remedies=list(map(str, cures)),
        cures=cures,
        advice=USE_A_SCALER if rerun.loss_scale == 1 else None,
    )
