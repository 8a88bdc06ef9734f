"""`nanbench.fidelity`: how true is the gradient in half precision?"""

import json
import math
from collections import defaultdict
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from typing import Any

from torch import nn

from nanbench.diagnosis.batches import batch_size, take
from nanbench.diagnosis.error_flow import Crossings, jumps
from nanbench.diagnosis.gradients import Gradient, Overlap, cosine, gradient_of, overlaps
from nanbench.diagnosis.reruns import LossFunction, Rerun
from nanbench.errors import InputError
from nanbench.remedies.kinds import InFp32

_TRUE_ENOUGH = 0.999  # above this there is no source to look for
_SOURCES_TRIED = 3
_SHOWN = 5


@dataclass(frozen=True)
class ModuleFidelity:
    """This is the fidelity of all the weights in a module and below it."""

    cosine: float
    error_share: float  # of the whole gradient's squared error


@dataclass(frozen=True)
class Fidelity:
    """This says how near the gradient is to fp32's, as a whole and module by module."""

    precision: str
    cosine: float  # NaN if the step is not finite at any loss scale
    modules: dict[str, ModuleFidelity]
    between_batches: float | None  # the cosine of two fp32 gradients: of two batches, or of this one's halves
    source: str | None = None  # the module in which most of the error enters
    cosine_with_source_in_fp32: float | None = None

    def to_json(self) -> str:
        return json.dumps(asdict(self) | {"cosine": None if math.isnan(self.cosine) else self.cosine}, indent=1)

    def __str__(self) -> str:
        if math.isnan(self.cosine):
            return f"The step is not finite in {self.precision}. nanbench.diagnose says why."
        lines = [f"The gradient in {self.precision} has a cosine of {self.cosine:.4f} with fp32's."]
        if self.between_batches is not None:
            side = "nearer to" if self.cosine > self.between_batches else "further from"
            lines.append(f"It is {side} fp32's than another batch's is, which has {self.between_batches:.4f}.")
        if self.source is not None:
            lines.append(
                f"Error enters in {self.source}. With that in fp32 it is {self.cosine_with_source_in_fp32:.4f}."
            )
        parents = {name.rpartition(".")[0] for name in self.modules if name}
        leaves = sorted(
            (name for name in self.modules if name not in parents), key=lambda name: -self.modules[name].error_share
        )
        lines.append(f"{'cosine':>8} {'of the error':>13}  module")
        for name in leaves[:_SHOWN]:
            lines.append(
                f"{self.modules[name].cosine:8.4f} {self.modules[name].error_share:13.1%}  {name or '(top level)'}"
            )
        return "\n".join(lines)


def _by_module(parts: dict[str, Overlap]) -> dict[str, ModuleFidelity]:
    members = defaultdict(list)
    for name, part in parts.items():
        path = name.split(".")
        for depth in range(len(path)):
            members[".".join(path[:depth])].append(part)
    totals = {name: Overlap.total(some) for name, some in members.items()}
    errors = {name: max(0, total.own_square + total.true_square - 2 * total.product) for name, total in totals.items()}
    return {name: ModuleFidelity(total.cosine, errors[name] / (errors[""] or 1)) for name, total in totals.items()}


def _between_batches(exact: Rerun, true: Gradient, other_batch: Any) -> float | None:
    if other_batch is not None:
        other = gradient_of([replace(exact, batch=other_batch)])
        return None if other is None else cosine(other, true)
    everyone = range(batch_size(exact.batch))
    if len(everyone) > 1:
        with suppress(Exception):  # a model may refuse half a batch
            halves = (take(exact.batch, everyone[start::2], cut_padding=True) for start in range(2))
            first, second = (gradient_of([replace(exact, batch=half)]) for half in halves)
            return cosine(first, second) if first and second else None
    return None


def fidelity(
    model: nn.Module,
    loss_fn: LossFunction,
    batch: Any,
    precision: str = "bf16",
    *,
    loss_scale: float | None = None,
    whole_model: bool | None = None,
    other_batch: Any = None,
) -> Fidelity:
    """Compares the gradient in `precision` with fp32's, under the same dropout. The model is left as it was found.

    In fp16 the loss scale starts at `loss_scale`, or at 65,536, and is lowered until the gradient is finite.
    """
    usual_scale = 65536 if precision == "fp16" else 1
    scale = usual_scale if loss_scale is None else loss_scale
    rerun = Rerun.of(model, loss_fn, batch, precision, scale, whole_model)
    own_crossings = Crossings()
    true_crossings = Crossings()
    true = gradient_of([rerun.in_fp32], true_crossings)
    if true is None:
        raise InputError('The step is not finite even in fp32. Call nanbench.diagnose(…, precision="fp32") first.')
    if not true:
        raise InputError("No weight of the model gets a gradient from this loss, so there is nothing to compare.")
    own = gradient_of([rerun], own_crossings)
    if own is None:
        return Fidelity(precision, math.nan, {}, None)
    modules = _by_module(overlaps(own, true))
    found = Fidelity(precision, modules[""].cosine, modules, _between_batches(rerun.in_fp32, true, other_batch))
    suspects = [name for name in jumps(own_crossings, true_crossings) if name] if found.cosine < _TRUE_ENOUGH else []
    # A jump in the error only points at a module. The source is the one that helps most when it runs in fp32.
    best = found.cosine + (1 - found.cosine) / 10
    for name in suspects[:_SOURCES_TRIED]:
        with suppress(RuntimeError):
            mended = cosine(gradient_of([replace(rerun, remedy=InFp32((name,)))]), true)
            if mended > best:
                best = mended
                found = replace(found, source=name, cosine_with_source_in_fp32=mended)
    return found
