"""Experiments on the failing step: which samples cause it, and what makes it finite."""

import bisect
import math
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice

import torch
from torch import nn

from nanbench.diagnosis.batches import batch_size, take
from nanbench.diagnosis.invariances import idle_biases
from nanbench.diagnosis.reruns import Rerun, Trial
from nanbench.diagnosis.tracer import Origin
from nanbench.remedies.kinds import DropBias, InFp32, LeaveOutSamples, LowerLossScale, RestoreState, UsePrecision
from nanbench.remedies.remedy import Remedy
from nanbench.torch_compat.wrappers import unwrapped
from nanbench.tracing.observer import Observer
from nanbench.tracing.operations import Operation
from nanbench.tracing.state import is_finite

LOWEST_SCALE = 1e-4
_STAND_INS_TRIED = 8


def _trial_on(rerun: Rerun, indices: Sequence[int]) -> Trial:
    """There are always as many as before: a model may index its batch by position."""
    trial = replace(rerun, batch=take(rerun.batch, indices)).trial()
    if trial.obstacle:
        return replace(rerun, batch=take(rerun.batch, indices, cut_padding=True)).trial()
    return trial


def guilty_samples(rerun: Rerun) -> list[int]:
    """Finds them by halving. A healthy sample stands in for those left out, so shapes and dropout stay as they were."""
    size = batch_size(rerun.batch)
    everyone = range(size)
    tried = everyone[:: math.ceil(size / _STAND_INS_TRIED)] if size > 1 else []
    stand_in = next((index for index in tried if _trial_on(rerun, [index] * size).passed), None)
    if stand_in is None:
        return []

    def trial_with(kept: Sequence[int]) -> Trial:
        return _trial_on(rerun, [index if index in kept else stand_in for index in everyone])

    def search(group: range) -> list[int]:
        if len(group) == 1:
            return list(group)
        halves = group[: len(group) // 2], group[len(group) // 2 :]
        return [index for half in halves if trial_with(half).failed for index in search(half)]

    guilty = search(everyone)
    if guilty and trial_with([index for index in everyone if index not in guilty]).passed:
        return guilty
    return []


def fails_on_the_same_draws(rerun: Rerun) -> bool:
    """A run in fp32 may draw other masks, and pass by luck. So this follows the real run with fp32 twins."""
    has_drawn = False
    twin_of_loss = None

    def note(operation: Operation) -> None:
        nonlocal has_drawn, twin_of_loss
        has_drawn |= torch.Tag.nondeterministic_seeded in operation.call.op.tags
        twin_of_loss = operation.twins.get(0)

    observed = Observer(note, shadowed=True).observing(modules=False)(rerun.loss_fn)
    has_failed = replace(rerun, loss_fn=observed, backward=False).trial().failed
    return has_failed and has_drawn and twin_of_loss is not None and not is_finite(twin_of_loss)


def highest_safe_scale(rerun: Rerun) -> float | None:
    halvings = math.floor(math.log2(rerun.loss_scale / LOWEST_SCALE))
    scales = [rerun.loss_scale / 2**count for count in range(1, halvings + 1)]
    if not (scales and replace(rerun, loss_scale=scales[-1]).trial().passed):
        return None
    return scales[bisect.bisect_left(scales, True, key=lambda scale: replace(rerun, loss_scale=scale).trial().passed)]


def twins(model: nn.Module, name: str) -> tuple[str, ...]:
    """This module, then those in its place in the other layers, which often share its fault."""
    pattern = re.sub(r"\b\d+\b", "*", name)
    others = [other for other, _ in model.named_modules() if re.sub(r"\b\d+\b", "*", other) == pattern]
    if pattern.endswith("*"):
        return (name,)
    return (name, *(other for other in others if other != name))


def _fp32_choices(model: nn.Module, name: str) -> Iterator[InFp32]:
    """Gives the module alone, then with its twins; then its parent."""
    while name:
        yield from map(InFp32, dict.fromkeys([(name,), twins(model, name)]))
        name = name.rpartition(".")[0]


def _exact_remedies(rerun: Rerun, module: str) -> Iterator[Remedy]:
    """They keep the function and cost nothing. The module's own biases are named first."""

    def helps(remedy: Remedy) -> bool:
        return replace(rerun, remedy=remedy).trial().passed

    with suppress(Exception):  # a model that refuses these experiments has no such remedy
        idle = idle_biases(rerun, helps)
        if idle:
            remedy = DropBias(tuple(sorted(idle.biases, key=lambda name: not name.startswith(f"{module}."))))
            if helps(remedy):
                yield remedy


def working_remedies(
    rerun: Rerun, origin: Origin | None, samples: list[int], scale: float | None, fails_in_fp32: bool | None
) -> Iterator[Remedy]:
    """Each was run on this very step, and left the loss, the gradients and the buffers finite."""
    if origin and origin.site.phase == "state" and replace(rerun, mend_state=True).trial().passed:
        yield RestoreState()
    is_half = rerun.precision != "fp32"
    if is_half and origin and not fails_in_fp32:
        if origin.mechanism.overflow:
            yield from _exact_remedies(rerun, origin.site.module)
        choices = _fp32_choices(unwrapped(rerun.model), origin.site.module)
        yield from islice((choice for choice in choices if replace(rerun, remedy=choice).trial().passed), 1)
    if scale:
        yield LowerLossScale(scale)
    if samples and fails_in_fp32:  # the step passed with a healthy sample in their place
        yield LeaveOutSamples(tuple(samples))
    if is_half and fails_in_fp32 is False:
        yield UsePrecision("fp32")
    # It comes last: where values keep growing, bf16 has only hidden the failure in our runs.
    if rerun.precision == "fp16" and replace(rerun, precision="bf16", loss_scale=1).trial().passed:
        yield UsePrecision("bf16")
