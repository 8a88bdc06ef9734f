"""Remedies that act while a model trains: they add to its loss, or change its weights after an update."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from nanbench.bench.config.own_remedies import remedy_hooks
from nanbench.bench.config.schema import Config
from nanbench.bench.models.attention import Attention
from nanbench.bench.runtime.ranks import Ranks
from nanbench.errors import InputError
from nanbench.precision.policy import at_least_fp32

_FREE_LOGIT = 25  # icefall's limit


class Intervention:
    """A subclass overrides either method, or both."""

    def added_loss(self, model: nn.Module) -> Tensor | None:
        """It is called after each forward pass. It is added to the mean loss."""
        return None

    def after_update(self, weights: dict[str, Tensor]) -> None:
        """It is called after each update that was applied. `weights` are those that the optimizer steps, by name."""


def _attentions(model: nn.Module, setting: str) -> dict[str, Attention]:
    found = {name: module for name, module in model.named_modules() if isinstance(module, Attention)}
    if not found or any(attention.arithmetic.fused for attention in found.values()):
        raise InputError(f'"{setting}" needs the attention scores, and this model does not show them.')
    return found


class LogitClip(Intervention):
    """This is QK-clip, from the Kimi K2 report. A head whose largest logit passed the limit is scaled back to it."""

    def __init__(self, model: nn.Module, limit: float, ranks: Ranks) -> None:
        self._attentions = _attentions(model, "logit_clip")
        self._limit = limit
        self._ranks = ranks
        self._heads = [attention.heads for attention in self._attentions.values()]
        self._largest = torch.zeros(sum(self._heads), device=next(model.parameters()).device)
        for attention, largest in zip(self._attentions.values(), self._largest.split(self._heads), strict=True):
            attention.logits.register_forward_hook(partial(self._note, attention.logit_unit, largest))

    @staticmethod
    def _note(unit: float, largest: Tensor, module: nn.Module, _: Any, logits: Tensor) -> None:
        if module.training:
            now = logits.detach().abs().amax((0, 2, 3)).float() * unit
            largest.copy_(largest.maximum(now.nan_to_num(0, 0)))

    def after_update(self, weights: dict[str, Tensor]) -> None:
        # The query and the key each take half of the change.
        factors = (self._limit / self._ranks.maximum(self._largest)).clamp(max=1).sqrt().split(self._heads)
        for (name, attention), factor in zip(self._attentions.items(), factors, strict=True):
            for part, head_axis in attention.logit_weights().items():
                weights[f"{name}.{part}"].movedim(head_axis, -1).unflatten(-1, (len(factor), -1)).mul_(factor[:, None])
        self._largest.zero_()


class ScorePenalty(Intervention):
    """This is a small loss on the part of each logit beyond 25, as in icefall's Zipformer."""

    def __init__(self, model: nn.Module, weight: float) -> None:
        self._weight = weight
        self._excess: dict[nn.Module, Tensor] = {}
        for attention in _attentions(model, "score_penalty").values():
            attention.logits.register_forward_hook(partial(self._note, attention.logit_unit))

    def _note(self, unit: float, module: nn.Module, _: Any, logits: Tensor) -> None:
        if logits.requires_grad:
            self._excess[module] = (at_least_fp32(logits).abs() * unit - _FREE_LOGIT).relu().sum() / len(logits)

    def added_loss(self, model: nn.Module) -> Tensor | None:
        excess = list(self._excess.values())
        self._excess = {}
        return self._weight * torch.stack(excess).sum() if excess else None


class Shrink(Intervention):
    """This is weight decay that does not depend on the learning rate (Wortsman et al., arXiv 2309.14322)."""

    def __init__(self, share: float) -> None:
        self._share = share

    def after_update(self, weights: dict[str, Tensor]) -> None:
        torch._foreach_mul_(list(weights.values()), 1 - self._share)


class OwnRemedy(Intervention):
    """This calls the functions of a user's own remedy."""

    def __init__(self, name: str) -> None:
        self._hooks = remedy_hooks(name)

    def added_loss(self, model: nn.Module) -> Tensor | None:
        hook = self._hooks.get("added_loss")
        return hook(model) if hook else None

    def after_update(self, weights: dict[str, Tensor]) -> None:
        hook = self._hooks.get("after_update")
        if hook:
            hook(weights)


def interventions(config: Config, model: nn.Module, ranks: Ranks) -> list[Intervention]:
    found: list[Intervention] = []
    if config.logit_clip:
        found.append(LogitClip(model, config.logit_clip, ranks))
    if config.score_penalty:
        found.append(ScorePenalty(model, config.score_penalty))
    if config.independent_decay:
        found.append(Shrink(config.independent_decay))
    if config.remedy:
        found.append(OwnRemedy(config.remedy))
    return found
