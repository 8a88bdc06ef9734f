"""The one attention. Its products are written out, because a fused kernel would hide the faults under study."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nanbench.bench.config.layers import (
    Arithmetic,
    Masking,
)
from nanbench.bench.models.dropout import Dropout
from nanbench.bench.models.gauge import Gauge
from nanbench.bench.models.positions import Operands, Positions, by_key
from nanbench.precision.policy import at_least_fp32, in_fp32
from nanbench.remedies.shifts import centred

_LARGE_NEGATIVE = -1e9
_WAVLM_FACTOR = 32


def padding_mask(lengths: Tensor, frames: int) -> Tensor:
    """Returns (batch, 1, 1, keys), true at padded keys."""
    return (torch.arange(frames, device=lengths.device) >= lengths[:, None])[:, None, None]


def mask_scores(scores: Tensor, attention_mask: Tensor, how: Masking) -> Tensor:
    """Hides keys. scores: (batch, heads, queries, keys); attention_mask: true where a query must not see a key."""
    if how == "add_in_place":
        # AVEC's fault. The sum keeps the scores' dtype, and in fp16 -1e9 is -inf.
        return scores.add_(attention_mask * _LARGE_NEGATIVE)
    if how == "add":
        # Its smallest fix. Out of place, the fp32 mask promotes the sum.
        return scores + attention_mask * _LARGE_NEGATIVE
    return scores.masked_fill(attention_mask, torch.finfo(scores.dtype).min if how == "lowest" else -torch.inf)


def score_products(operands: Operands, query_scale: float, *, fp32: bool) -> Tensor:
    """Returns (batch, heads, queries, keys)."""

    def plain(left: Tensor, right: Tensor) -> Tensor:
        return (left if query_scale == 1 else left * query_scale) @ right.mT

    product: Callable[..., Tensor] = partial(in_fp32, plain) if fp32 else plain
    scores = product(operands.query, operands.key)
    if operands.offset_query is None or operands.offsets is None:
        return scores
    return scores + by_key(product(operands.offset_query, operands.offsets))


class _HeadNorm(nn.Module):
    """This gives each query or key a fixed length, times a learned gain."""

    def __init__(self, depth: int) -> None:
        super().__init__()
        self.gain = nn.Parameter(torch.ones(depth))

    def forward(self, x: Tensor) -> Tensor:
        return (F.normalize(at_least_fp32(x), dim=-1) * x.shape[-1] ** 0.5 * self.gain).to(x.dtype)


class Attention(nn.Module):
    """This is multi-head attention, whose arithmetic its settings choose."""

    def __init__(
        self,
        width: int,
        heads: int,
        arithmetic: Arithmetic,
        positions: Positions | None = None,
        *,
        dropout: float = 0,
        bias: bool = True,
        scale: float | None = None,
    ) -> None:
        super().__init__()
        self.heads = heads
        self.arithmetic = arithmetic
        self.dropout = Dropout(dropout)
        self.scale = scale or (width // heads) ** -0.5
        self.query, self.key, self.value, self.output = (nn.Linear(width, width, bias=bias) for _ in range(4))
        norm = partial(_HeadNorm, width // heads) if arithmetic.query_key_norm else nn.Identity
        self.query_norm = norm()
        self.key_norm = norm()
        self.positions = positions or Positions()
        self.scores = Gauge("attention_score")
        self.logits = nn.Identity()  # where a hook reads the scaled scores, in multiples of `logit_unit`
        self.logit_unit = _WAVLM_FACTOR if arithmetic.scale == "wavlm" else 1

    def logit_weights(self) -> dict[str, int]:
        """Returns the weights that the query or the key is linear in, each with the axis along which its heads lie."""
        parts = ("query.", "key.", "positions.project.", "positions.biases", "positions.gains")
        names = [name for name, _ in self.named_parameters() if name.startswith(parts)]
        return {name: 1 if name.endswith(("biases", "gains")) else 0 for name in names}

    def forward(self, x: Tensor, attention_mask: Tensor | None = None, memory: Tensor | None = None) -> Tensor:
        """x: (batch, queries, width). The keys come from `memory`, or from x."""
        placed = self.positions.before_projection(x)
        query = self._split(self.query(placed))
        key = self._split(self._keys(placed if memory is None else memory))
        operands = self.positions(self.query_norm(query), self.key_norm(key))
        if self.arithmetic.keys == "centred":  # only now, as a rotation by position would not keep a shift shared
            operands = operands._replace(key=centred(operands.key, -2))
        value = self._split(self.value(x if memory is None else memory))
        if self.arithmetic.fused:
            mixed = self._fused(operands, value, attention_mask)
        else:
            mixed = self.dropout(self._weights(operands, attention_mask).to(value.dtype)) @ value
        return self.output(mixed.transpose(1, 2).flatten(2))

    def _keys(self, x: Tensor) -> Tensor:
        """The bias stays among the weights, unused, so that a run can drop it at any update."""
        if self.arithmetic.keys == "no_bias":
            return F.linear(x, self.key.weight)
        return self.key(x)

    def _split(self, x: Tensor) -> Tensor:
        return x.unflatten(-1, (self.heads, -1)).transpose(1, 2)

    def _weights(self, operands: Operands, attention_mask: Tensor | None) -> Tensor:
        how = self.arithmetic
        query_scale = {"last": 1, "first": self.scale, "wavlm": self.scale / _WAVLM_FACTOR}[how.scale]
        scores = self.scores(score_products(operands, query_scale, fp32=how.fp32_from == "products"))
        if how.scale == "last":
            scores = self.scores(scores * self.scale)
        scores = self.logits(scores)
        if how.soft_cap:
            scores = (scores / how.soft_cap).tanh() * how.soft_cap
        if how.fp32_from == "mask":
            scores = at_least_fp32(scores)
        if attention_mask is not None:
            scores = mask_scores(scores, attention_mask, how.mask)
        if how.scale == "wavlm":
            # Softmax ignores a shift, and without their maximum the scores can only overflow downwards, to weight 0.
            scores = (scores - scores.detach().amax(-1, keepdim=True)) * _WAVLM_FACTOR
        if how.fp32_from == "softmax":
            scores = at_least_fp32(scores)
        return scores.softmax(-1)

    def _fused(self, operands: Operands, value: Tensor, attention_mask: Tensor | None) -> Tensor:
        """torch picks the kernel, so one exists for every dtype."""
        mask = None if attention_mask is None else ~attention_mask
        if operands.offset_query is not None and operands.offsets is not None:
            mask = by_key(operands.offset_query * self.scale @ operands.offsets.mT)
            mask = mask if attention_mask is None else mask.masked_fill(attention_mask, -torch.inf)
        query = operands.query.to(value.dtype)
        key = operands.key.to(value.dtype)
        dropout = self.dropout.p if self.training else 0
        return F.scaled_dot_product_attention(query, key, value, mask, dropout, scale=self.scale)


class PatchAttention(nn.Module):
    """This is the Efficient Conformer's attention between the means of `size` frames."""

    def __init__(self, attention: Attention, size: int, *, hide_padded_queries: bool) -> None:
        super().__init__()
        self.attention = attention
        self.size = size
        self.hide_padded_queries = hide_padded_queries

    def forward(self, x: Tensor, attention_mask: Tensor) -> Tensor:
        frames = x.shape[1]
        surplus = -frames % self.size
        patches = F.pad(x, (0, 0, 0, surplus)).unflatten(1, (-1, self.size)).mean(2)
        attention_mask = F.pad(attention_mask, (0, surplus), value=True).unflatten(-1, (-1, self.size)).any(-1)
        if surplus and self.hide_padded_queries:
            # Upstream pads its mask along both axes, so the last patch is a query that may see no key at all.
            attention_mask = F.pad(attention_mask.expand(-1, -1, patches.shape[1] - 1, -1), (0, 0, 0, 1), value=True)
        return self.attention(patches, attention_mask).repeat_interleave(self.size, dim=1)[:, :frames]
