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
from nanbench.precision.nested import tensors_in
from nanbench.remedies.kinds import CentreKeys, DropBias
from nanbench.remedies.shifts import parts_of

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


def _outputs(rerun: Rerun, change: Callable[[nn.Module], object]) -> list[Tensor]:
    """The loss, what the outermost modules return, and the buffers, which a batch norm writes a bias into."""
    outputs, running = list[Tensor](), list[None]()

    def leave(module: nn.Module, inputs: Any, output: Any) -> None:
        running.pop()
        outputs.extend([] if running else [tensor.detach().clone() for tensor in tensors_in(output)])

    forward = replace(rerun.in_fp32, backward=False)
    with forward.staged() as (model, batch), ExitStack() as stack:
        if callable(undo := change(model)):
            stack.callback(undo)
        for module in (part for part in model.modules() if not isinstance(part, torch.jit.ScriptModule)):
            stack.enter_context(module.register_forward_pre_hook(lambda *_: running.append(None)))
            stack.enter_context(module.register_forward_hook(leave))
        loss = forward.passes(model, batch)
        return [tensor for tensor in (loss, *outputs, *model.buffers()) if tensor.is_floating_point()]


def _agree(these: list[Tensor], those: list[Tensor]) -> bool:
    def close(this: Tensor, that: Tensor) -> bool:
        if this.shape != that.shape or not torch.equal(this.isfinite(), that.isfinite()):
            return False
        this, that = (tensor.double().nan_to_num(0, 0, 0) for tensor in (this, that))
        return bool((this - that).norm() <= _UNCHANGED * this.norm())

    return len(these) == len(those) and all(map(close, these, those))


def _disturb(biases: Sequence[str], model: nn.Module) -> None:
    """A bias that is still near zero would pass for idle if it were only dropped."""
    for bias, part in parts_of(model, biases):
        bias.data[part] += torch.arange(len(bias.data[part]), device=bias.device).sin()


def idle_biases(rerun: Rerun) -> DropBias | None:
    """Every bias that this step's fp32 output is shown not to depend on."""
    with rerun.in_fp32.staged() as (model, batch):
        rerun.in_fp32.passes(model, batch)
        candidates = list(_candidate_biases(model))
    if not candidates:
        return None
    expected = _outputs(rerun, lambda _: None)

    def proven(biases: list[str]) -> list[str]:
        changes = (partial(_disturb, biases), DropBias(tuple(biases)).apply)
        if all(_agree(expected, _outputs(rerun, change)) for change in changes):
            return biases
        halves = (biases[: len(biases) // 2], biases[len(biases) // 2 :]) if len(biases) > 1 else ()
        return [bias for half in halves for bias in proven(half)]

    return DropBias(tuple(idle)) if (idle := proven(candidates)) else None


def centrable_keys(rerun: Rerun, within: str, twins: Callable[[str], tuple[str, ...]]) -> Iterator[CentreKeys]:
    """The layers inside the module `within` whose output may lose its mean over some axis but the last."""
    candidates: dict[tuple[str, int], None] = {}

    def note(name: str, gradient: Tensor) -> None:
        for axis in range(gradient.dim() - 1):
            if gradient.sum(axis).norm() < _CANCELLED * gradient.norm():
                candidates[name, axis] = None

    def watch(name: str, module: nn.Module, inputs: Any, output: Any) -> None:
        if isinstance(output, Tensor) and output.requires_grad:
            output.register_hook(partial(note, name))

    with rerun.in_fp32.staged() as (model, batch), ExitStack() as hooks:
        for name, module in model.get_submodule(within).named_modules(prefix=within):
            if name != within and any(weight.dim() > 1 for weight in module.parameters(recurse=False)):
                hooks.enter_context(module.register_forward_hook(partial(watch, name)))
        rerun.in_fp32.passes(model, batch)
    expected = _outputs(rerun, lambda _: None) if candidates else []
    for name, axis in candidates:
        for remedy in (CentreKeys(names, axis) for names in dict.fromkeys([twins(name), (name,)])):
            if _agree(expected, _outputs(rerun, remedy.apply)):
                yield remedy
                break
