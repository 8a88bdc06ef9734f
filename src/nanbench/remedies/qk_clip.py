"""Holding growing attention scores down, by scaling back a head's query and key weights after the update.

This is QK-clip, from Kimi K2's report.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class HeadWeights(NamedTuple):
    """These are the weights behind one attention's scores, and nothing else."""

    owners: dict[str, Tensor]  # by a weight's name, the head of each of its rows or columns, or -1
    heads: int
    degree: int  # a factor on them all lowers the scores by this power of itself

    def factors(self, by_head: Tensor) -> dict[str, Tensor]:
        """Spreads a factor for each head over the rows or columns of each weight."""
        table = torch.cat([by_head.float().cpu(), torch.ones(1)])
        return {name: table[heads] for name, heads in self.owners.items()}

    def peaks(self, logits: Tensor) -> Tensor:
        return logits.view(-1, self.heads).amax(0)

    def to_the_limit(self, logits: Tensor, limit: float) -> dict[str, Tensor]:
        """Gives the factors that bring each head's largest logit back to the limit."""
        if len(logits) % self.heads or logits.max() <= limit:
            return {}
        return self.factors((limit / self.peaks(logits)).clamp(max=1) ** (1 / self.degree))


def master_of(weight: Tensor, weights: Sequence[Tensor], trained: Sequence[Tensor]) -> Tensor | None:
    """Finds the optimizer's own copy of it, or its part of a flat one. Ask between updates, when the two agree."""
    if any(weight is each for each in trained):
        return weight.data
    place = next(number for number, each in enumerate(weights) if each is weight)
    start = sum(each.numel() for each in weights[:place] if each.requires_grad)
    for master in (each.data for each in trained):
        part = master if master.numel() == weight.numel() else master.flatten()[start : start + weight.numel()]
        if part.numel() == weight.numel() and torch.equal(part.view_as(weight).to(weight.dtype), weight):
            return part.view_as(weight)
    return None
