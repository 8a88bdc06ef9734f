"""Cheaper ways to compute parts of an ESPnet model on a CPU.

The weights, the function and the dtype of each value stay ESPnet's; sums come in another order.
"""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nanbench.bench.models.dropout import Dropout
from nanbench.bench.models.gauge import Gauge

_PLACES_AT_ONCE = 512  # so that what lies between the two convolutions stays in the cache


class _Subsampling(nn.Sequential):
    """It computes two convolutions, each with its ReLU, as two matrix products.

    The first makes its outputs in the order in which the second reads them, and so makes some twice. That costs less
    than a strided convolution's backward pass.
    """

    def forward(self, x: Tensor) -> Tensor:
        first: Any
        second: Any
        first, _, second, _, gauge = self
        if not x.is_cpu:
            return super().forward(x)
        patches = x[:, 0]
        for convolution in (first, second):
            for axis, size, stride in zip((1, 2), convolution.kernel_size, convolution.stride, strict=True):
                patches = patches.unfold(axis, size, stride)
        # (batch, frames, bands, the second's window, the first's window and a 1 for its bias)
        patches = F.pad(patches.permute(0, 1, 2, 5, 6, 3, 4).flatten(5), (0, 1), value=1)
        # Not `F.linear`: with so few inputs, its layout makes the weight's gradient seven times as slow.
        inner = torch.cat([first.weight.flatten(1).T, first.bias[None]])
        outer = second.weight.permute(0, 2, 3, 1).flatten(1)
        bias = second.bias[:]  # no leaf, so autocast does not cache it and sum the pieces' gradients in half
        outputs = [
            F.linear(gauge(some.flatten(0, 1) @ inner).relu_().view(len(some), -1), outer, bias)
            for some in patches.flatten(0, 2).flatten(1, 2).split(_PLACES_AT_ONCE)
        ]
        return gauge(torch.cat(outputs)).relu_().unflatten(0, patches.shape[:3]).permute(0, 3, 1, 2)


def _is_subsampling(module: nn.Module) -> bool:
    if type(module) is not nn.Sequential or [type(part) for part in module] != [nn.Conv2d, nn.ReLU] * 2:
        return False
    convolutions: list[Any] = [module[0], module[2]]
    return convolutions[0].in_channels == 1 and all(
        (part.padding, part.dilation, part.groups) == ((0, 0), (1, 1), 1) and part.bias is not None
        for part in convolutions
    )


class _Depthwise(nn.Conv1d):
    """It treats the frames as a channels-last image of height 1."""

    def forward(self, x: Tensor) -> Tensor:
        if not x.is_cpu:
            return super().forward(x)
        image = x[:, :, None].contiguous(memory_format=torch.channels_last)
        return F.conv2d(
            image, self.weight[:, :, None], self.bias, padding=(0, int(self.padding[0])), groups=self.groups
        )[:, :, 0]


def _is_depthwise(module: Any) -> bool:
    return (
        type(module) is nn.Conv1d
        and module.groups == module.in_channels
        and (module.stride, module.dilation, module.padding_mode) == ((1,), (1,), "zeros")
        and not isinstance(module.padding, str)
    )


def _shift(scores: Tensor) -> Tensor:
    """Turns scores by distance into scores by key, as a view, where ESPnet pads and copies."""
    scores, frames = scores.contiguous(), scores.shape[2]
    strides = (*scores.stride()[:2], scores.stride(2) - 1, 1)
    return scores.as_strided((*scores.shape[:3], frames), strides, scores.storage_offset() + frames - 1)


def _attend(attention: Any, value: Tensor, scores: Tensor, mask: Tensor | None) -> Tensor:
    """ESPnet masks every score before the softmax and after it, and again in the backward pass. A hidden key's weight
    and gradient are exactly zero after the first of these, which need touch only the padding."""
    if mask is not None and mask.is_cpu and mask.shape[:2] == (len(scores), 1) and mask.any(-1).all():
        clips, keys = (mask[:, 0] == 0).nonzero().unbind(1)
        scores.data[clips, :, :, keys] = torch.finfo(scores.dtype).min
        mask = None
    return type(attention).forward_attention(attention, value, scores, mask)


def use_faster_kernels(model: nn.Module) -> None:
    from espnet2.legacy.nets.pytorch_backend.transformer.attention import (
        MultiHeadedAttention,
        RelPositionMultiHeadedAttention,
    )

    for module in list(model.modules()):
        if type(module) is nn.Dropout:
            module.__class__ = Dropout
        elif _is_subsampling(module):
            module.add_module("4", Gauge("activation"))  # as the convolutions' own hooks no longer run
            module.__class__ = _Subsampling
        elif _is_depthwise(module):
            module.__class__ = _Depthwise
        elif isinstance(module, MultiHeadedAttention):
            module.forward_attention = functools.partial(_attend, module)
            if type(module) is RelPositionMultiHeadedAttention and not module.zero_triu:
                module.rel_shift = _shift
