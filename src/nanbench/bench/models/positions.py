"""The ways in which attention learns where a frame is."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from nanbench.precision.policy import at_least_fp32


class Operands(NamedTuple):
    """These are what the scores are made of: score(i, j) = query[i] · key[j] + offset_query[i] · offsets[i − j].

    The first three are (batch, heads, frames, depth). offsets: (heads or 1, 2 frames − 1, depth), largest first.
    """

    query: Tensor
    key: Tensor
    offset_query: Tensor | None = None
    offsets: Tensor | None = None


def _angles(positions: Tensor, width: int, base: float) -> Tensor:
    return positions[:, None] * base ** (-torch.arange(0, width, 2, device=positions.device) / width)


def sinusoids(positions: Tensor, width: int) -> Tensor:
    angles = _angles(positions, width, 10_000)
    return torch.stack([angles.sin(), angles.cos()], dim=-1).flatten(-2)


def rotate(x: Tensor, positions: Tensor, base: float) -> Tensor:
    """Applies rotary positions, in at least fp32. x: (…, frames, depth)."""
    angles = _angles(positions, x.shape[-1], base)
    cos = angles.cos()
    sin = angles.sin()
    first, second = at_least_fp32(x).chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)


def _offsets(query: Tensor) -> Tensor:
    frames = query.shape[-2]
    return torch.arange(frames - 1, -frames, -1, device=query.device)


def by_key(by_offset: Tensor) -> Tensor:
    """Turns (…, queries, 2 queries − 1) into (…, queries, keys): each row starts one place further left."""
    frames = by_offset.shape[-2]
    if frames == 1:
        return by_offset
    flat = by_offset.flatten(-2)[..., frames - 1 : -1]
    return flat.unflatten(-1, (frames, 2 * frames - 2))[..., :frames]


class Positions(nn.Module):
    """This adds no positions, and is the base of those that do."""

    def before_projection(self, x: Tensor) -> Tensor:
        return x

    def forward(self, query: Tensor, key: Tensor) -> Operands:
        return Operands(query, key)


class RelativePositions(Positions):
    """These are projected sinusoids of the offset. With `query_biases` it is Transformer-XL's form."""

    def __init__(self, width: int, heads: int, *, query_biases: bool) -> None:
        super().__init__()
        self.heads = heads
        self.project = nn.Linear(width, width, bias=not query_biases)
        self.biases = nn.Parameter(torch.zeros(2, heads, 1, width // heads)) if query_biases else None

    def forward(self, query: Tensor, key: Tensor) -> Operands:
        waves = sinusoids(_offsets(query), self.project.in_features).to(self.project.weight.dtype)
        offsets = self.project(waves).unflatten(-1, (self.heads, -1)).transpose(0, 1)
        if self.biases is None:
            return Operands(query, key, query, offsets)
        return Operands(query + self.biases[0], key, query + self.biases[1], offsets)


class OffsetTable(Positions):
    """It has a learned vector for each offset from −reach to reach − 1, shared by all heads."""

    def __init__(self, reach: int, depth: int) -> None:
        super().__init__()
        self.reach = reach
        self.table = nn.Embedding(2 * reach, depth)

    def forward(self, query: Tensor, key: Tensor) -> Operands:
        offsets = self.table(_offsets(query).clamp(-self.reach, self.reach - 1) + self.reach)
        return Operands(query, key, query, offsets[None])


class RotaryInput(Positions):
    """These are fairseq's rotary positions, which turn the input before the query and key are projected."""

    def __init__(self, heads: int) -> None:
        super().__init__()
        self.heads = heads

    def before_projection(self, x: Tensor) -> Tensor:
        by_head = x.unflatten(-1, (self.heads, -1)).transpose(1, 2)
        turned = rotate(by_head, torch.arange(x.shape[1], device=x.device), 10_000)
        return turned.transpose(1, 2).flatten(2).to(x.dtype)
