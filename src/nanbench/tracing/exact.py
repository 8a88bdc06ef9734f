"""What an operation would have given in fp64, which tells an overflow from a singular point."""

import math

import torch
from torch import Tensor

from nanbench.tracing.calls import Call, is_real_or_complex


def in_fp64(call: Call, like: list[Tensor]) -> list[Tensor]:
    """Returns its leading outputs, or none if it cannot be run so."""
    wide = _widened(call)
    if call.name.startswith("scaled_dot_product"):
        return attention(wide)
    return wide.rerun(like) or []


def _widened(call: Call) -> Call:
    def widen(tensor: Tensor) -> Tensor:
        if not is_real_or_complex(tensor):
            return tensor.clone()
        return tensor.to(torch.complex128 if tensor.is_complex() else torch.float64, copy=True)

    wide = call.with_tensors(widen)
    return wide.in_dtype(torch.float64)


def attention(call: Call) -> list[Tensor]:
    """It is written out, as CUDA's fused kernels refuse fp64. Dropout is left out."""
    given = call.by_name
    query, key, value = (given[name] for name in ("query", "key", "value"))
    groups = query.shape[1] // key.shape[1]
    key, value = (tensor.repeat_interleave(groups, 1) for tensor in (key, value))
    scale = given.get("scale") or query.shape[-1] ** -0.5
    scores = scale * query @ key.mT
    mask = given.get("attn_bias", given.get("attn_mask"))
    if mask is not None:
        scores = scores + mask
    if given.get("is_causal"):
        scores = scores.masked_fill(torch.ones_like(scores, dtype=torch.bool).triu(1), -math.inf)
    weights = scores.softmax(-1)
    if "backward" not in call.name:
        return [weights @ value]
    by_weight = call.args[0] @ value.mT
    by_score = scale * weights * (by_weight - (weights * by_weight).sum(-1, keepdim=True))
    shared = (by_score.mT @ query, weights.mT @ call.args[0])
    return [by_score @ key, *(gradient.unflatten(1, (-1, groups)).sum(2) for gradient in shared)]
