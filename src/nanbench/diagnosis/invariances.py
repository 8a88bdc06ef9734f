"""Finding, by experiment, the shifts that a model's output does not depend on.

One fp32 backward pass gives the candidates: where a shift changes nothing, the gradients along it cancel. Forward
passes then prove it. No name is consulted, so a key bias ahead of a rotary embedding is rightly kept.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from nanbench.diagnosis.reruns import Rerun
from nanbench.remedies.kinds import DropBias
from nanbench.remedies.shifts import parts_of
from nanbench.torch_compat.nested import map_tensors, tensors_in

# Of the gradient that would be there without cancellation. It only picks what is put to the proof.
_CANCELLED = 0.02
# Relative. fp32's own rounding of scores near 150,000 moves a model's output by a tenth of this.
_UNCHANGED = 1e-3


def _candidate_biases(model: nn.Module) -> Iterator[str]:
    """A bias is held against the weights in its rows. A third of one may be the keys' part of a fused projection."""
    for prefix, module in model.named_modules():
        gradients = {
            name: own.grad for name, own in module.named_parameters(prefix, recurse=False) if own.grad is not None
        }
        for name, gradient in gradients.items():
            size = gradient.numel()
            rows = [
                other for other in gradients.values() if other.dim() > 1 and len(other) == size and not other.is_sparse
            ]
            if gradient.dim() != 1 or not rows:
                continue
            parts = {name: slice(None)}
            for pieces in (pieces for pieces in (3, 2) if size % pieces == 0):
                cuts = range(0, size, size // pieces)
                parts |= {f"{name}[{at}:{at + cuts.step}]": slice(at, at + cuts.step) for at in cuts}
            for label, part in parts.items():
                if gradient[part].norm() < _CANCELLED * rows[0][part].norm() / math.sqrt(rows[0][0].numel()):
                    yield label
                    break


def _outputs(rerun: Rerun, evaluating: bool, change: Callable[[nn.Module], object]) -> list[Tensor]:
    """Returns the loss, what the outermost modules return, and the buffers, which a batch norm writes a bias into."""
    outputs: list[Tensor] = []
    running: list[None] = []

    def leave(module: nn.Module, inputs: Any, output: Any) -> None:
        running.pop()
        outputs.extend([] if running else [tensor.detach().clone() for tensor in tensors_in(output)])

    forward = replace(rerun.in_fp32, backward=False)
    with forward.staged() as (model, batch), ExitStack() as stack:
        for module in model.modules() if evaluating else ():
            module.training = False  # `eval` calls `train`, which in a trainer that is a module runs the training
        undo = change(model)
        if callable(undo):
            stack.callback(undo)
        for module in (part for part in model.modules() if not isinstance(part, torch.jit.ScriptModule)):
            stack.enter_context(module.register_forward_pre_hook(lambda *_: running.append(None)))
            stack.enter_context(module.register_forward_hook(leave))
        loss = forward.passes(model, batch)
        return [tensor for tensor in (loss, *outputs, *model.buffers()) if tensor.is_floating_point()]


def _agree(these: list[Tensor], those: list[Tensor]) -> bool:
    """Compares row by row, so that one loud sample cannot hide what happens to the others."""

    def close(this: Tensor, that: Tensor) -> bool:
        if this.shape != that.shape or not torch.equal(this.isfinite(), that.isfinite()):
            return False
        this, that = (torch.atleast_2d(tensor.double().nan_to_num(0, 0, 0)) for tensor in (this, that))
        rows = range(min(2, this.dim() - 1))  # the batch is on one of the first two axes
        norms = ([each.movedim(axis, 0).flatten(1).norm(dim=1) for each in (this - that, this)] for axis in rows)
        return all((gap <= _UNCHANGED * size).all() for gap, size in norms)

    return len(these) == len(those) and all(map(close, these, those))


def _of_ordinary_size(batch: Any) -> Any:
    """On a batch that is loud throughout, every bias is too small to matter."""

    def scaled(tensor: Tensor) -> Tensor:
        if (
            not tensor.is_floating_point() or tensor.dim() < 2 or not tensor.isfinite().all() or tensor.max() == 0
        ):  # the last is a mask
            return tensor
        size = tensor.detach().double().square().flatten(1).mean(1).sqrt().clamp(min=1)
        return (tensor.detach().movedim(0, -1) / size).movedim(-1, 0).to(tensor.dtype).contiguous()

    return map_tensors(scaled, batch)


def _disturb(biases: Sequence[str], model: nn.Module) -> None:
    """A bias that is still near zero would pass for idle if it were only dropped."""
    for bias, part in parts_of(model, biases):
        bias.data[part] += torch.arange(len(bias.data[part]), device=bias.device).sin()


def idle_biases(rerun: Rerun, could_help: Callable[[DropBias], bool] = lambda _: True) -> DropBias | None:
    """Finds the biases that the fp32 output does not depend on: in this step, on ordinary input, and in evaluation.

    The proof takes many passes, so `could_help` is first asked about dropping every candidate.
    """
    with rerun.in_fp32.staged() as (model, batch):
        rerun.in_fp32.passes(model, batch)
        candidates = list(_candidate_biases(model))
    if not candidates or not could_help(DropBias(tuple(candidates))):
        return None
    ordinary = replace(rerun, batch=_of_ordinary_size(rerun.batch))
    probes = [(rerun, False), (ordinary, False), (ordinary, True)]
    expected = [_outputs(*probe, lambda _: None) for probe in probes]

    def proven(biases: list[str]) -> list[str]:
        changes = (partial(_disturb, biases), DropBias(tuple(biases)).apply)
        pairs = zip(probes, expected, strict=True)
        if all(_agree(outputs, _outputs(*probe, change)) for probe, outputs in pairs for change in changes):
            return biases
        halves = (biases[: len(biases) // 2], biases[len(biases) // 2 :]) if len(biases) > 1 else ()
        return [bias for half in halves for bias in proven(half)]

    idle = proven(candidates)
    return DropBias(tuple(idle)) if idle else None
