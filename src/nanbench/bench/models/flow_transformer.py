"""Voicebox's network: a Transformer with registers, optional U-Net skips, and norms that the flow's time steers."""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nanbench.bench.config.layers import (
    FlowSettings,
)
from nanbench.bench.models.attention import Attention, padding_mask
from nanbench.bench.models.gauge import Gauge
from nanbench.bench.models.positions import Operands, Positions, rotate
from nanbench.precision.policy import in_fp32

_ROTARY_BASE = 50_000
_REGISTER_POSITION = -10_000


def rms_norm(x: Tensor, epsilon: float) -> Tensor:
    return F.normalize(x, dim=-1, eps=epsilon) * x.shape[-1] ** 0.5


class AdaptiveNorm(nn.Module):
    """This is a norm whose gain and shift come from the flow's time."""

    def __init__(self, settings: FlowSettings) -> None:
        super().__init__()
        self.epsilon = settings.norm_epsilon
        self.gain, self.shift = (nn.Linear(settings.time_width, settings.width) for _ in range(2))
        for linear, start in ((self.gain, 1), (self.shift, 0)):
            nn.init.zeros_(linear.weight)
            nn.init.constant_(linear.bias, start)

    def forward(self, x: Tensor, time: Tensor) -> Tensor:
        return rms_norm(x, self.epsilon) * self.gain(time) + self.shift(time)


class NormedRotary(Positions):
    """With the norm, queries and keys have length √depth, so a score is factor × depth × their cosine."""

    def __init__(self, settings: FlowSettings) -> None:
        super().__init__()
        self.settings = settings
        if settings.query_key_norm:
            self.gains = nn.Parameter(torch.ones(2, settings.heads, 1, settings.width // settings.heads))

    def forward(self, query: Tensor, key: Tensor) -> Operands:
        if self.settings.query_key_norm:
            epsilon = self.settings.norm_epsilon
            query = rms_norm(query, epsilon) * self.gains[0]
            key = rms_norm(key, epsilon) * self.gains[1]
        places = torch.arange(query.shape[-2], device=query.device) - self.settings.registers
        places = places.masked_fill(places < 0, _REGISTER_POSITION)
        return Operands(
            rotate(query, places, _ROTARY_BASE).to(query.dtype), rotate(key, places, _ROTARY_BASE).to(key.dtype)
        )


class FlowLayer(nn.Module):
    """This is one layer: attention, a gated feed-forward, and perhaps a skip."""

    def __init__(self, settings: FlowSettings, *, has_skip: bool) -> None:
        super().__init__()
        width = settings.width
        self.fp32_branches = settings.fp32_branches
        if has_skip:
            self.join_skip = nn.Linear(2 * width, width)
        self.attention_norm = AdaptiveNorm(settings)
        self.feed_forward_norm = AdaptiveNorm(settings)
        self.attention = Attention(
            width, settings.heads, settings.attention, NormedRotary(settings), bias=False, scale=settings.score_factor
        )
        self.expand = nn.Linear(width, 2 * settings.inner)
        self.project = nn.Linear(settings.inner, width)
        self.product = Gauge("geglu_activation")

    def forward(self, x: Tensor, skip: Tensor | None, time: Tensor, attention_mask: Tensor) -> Tensor:
        if skip is not None:
            x = self._branch(self.join_skip, torch.cat([x, skip * 2**-0.5], dim=-1))
        x = x + self.attention(self.attention_norm(x, time), attention_mask)
        return x + self._branch(self._gated, self.expand(self.feed_forward_norm(x, time)))

    def _gated(self, expanded: Tensor) -> Tensor:
        value, gate = expanded.chunk(2, dim=-1)
        return self.project(self.product(value * F.gelu(gate)))

    def _branch(self, function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        return in_fp32(function, x) if self.fp32_branches else function(x)


class FlowTransformer(nn.Module):
    """This is the stack of layers, with the registers in front of the frames."""

    def __init__(self, settings: FlowSettings) -> None:
        super().__init__()
        self.settings = settings
        self.frequencies = nn.Parameter(torch.randn(settings.width // 2))
        self.embed_time = nn.Sequential(nn.Linear(settings.width, settings.time_width), nn.SiLU())
        self.registers = nn.Parameter(torch.randn(settings.registers, settings.width))
        self._first_with_skip = settings.layers - settings.layers // 2 if settings.skips else settings.layers
        self.layers = nn.ModuleList(
            FlowLayer(settings, has_skip=number >= self._first_with_skip) for number in range(settings.layers)
        )
        self.final_gain = nn.Parameter(torch.ones(settings.width))

    def forward(self, x: Tensor, times: Tensor, lengths: Tensor) -> Tensor:
        """x: (batch, frames, width); times: (batch,), from 0 to 1."""
        angles = 2 * math.pi * times[:, None, None] * self.frequencies
        time = self.embed_time(torch.cat([angles.sin(), angles.cos()], dim=-1).to(self.frequencies.dtype))
        registers = self.settings.registers
        if registers:  # they are fp32, and under autocast they promote the whole stream
            x = torch.cat([self.registers.expand(len(x), -1, -1), x], dim=1)
        attention_mask = padding_mask(lengths + registers, x.shape[1])
        inputs = []
        for number, layer in enumerate(self.layers):
            inputs.append(x)
            x = layer(
                x,
                inputs[len(self.layers) - 1 - number] if number >= self._first_with_skip else None,
                time,
                attention_mask,
            )
        return rms_norm(x[:, registers:], self.settings.norm_epsilon) * self.final_gain
