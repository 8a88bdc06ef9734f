"""Transformer layers, an encoder and a decoder, as fairseq's speech models have them."""

from collections.abc import Callable, Iterable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nanbench.bench.config.layers import (
    TransformerSettings,
)
from nanbench.bench.models.attention import Attention, padding_mask
from nanbench.bench.models.conformer import TimeConvolution, feed_forward
from nanbench.bench.models.dropout import Dropout
from nanbench.bench.models.positions import Positions, sinusoids


def surviving[T](layers: Iterable[T], layer_drop: float, training: bool) -> Iterator[T]:
    """Gives the layers that LayerDrop keeps."""
    return (layer for layer in layers if not (training and layer_drop and torch.rand(()) < layer_drop))


def scale_gradient(x: Tensor, factor: float) -> Tensor:
    if x.requires_grad and factor != 1:
        x.register_hook(lambda gradient: gradient * factor)
    return x


class PositionConvolution(nn.Module):
    """This adds positions by a grouped convolution over the frames."""

    def __init__(self, settings: TransformerSettings) -> None:
        super().__init__()
        convolution = TimeConvolution(settings.width, settings.position_kernel, settings.position_groups)
        self.convolution = nn.utils.parametrizations.weight_norm(convolution, dim=3)  # a gain for each tap

    def forward(self, x: Tensor) -> Tensor:
        return x + F.gelu(self.convolution(x))


class TransformerLayer(nn.Module):
    """This is one layer, with its norms before or after its branches."""

    def __init__(
        self, settings: TransformerSettings, positions: Positions | None = None, *, cross: bool = False
    ) -> None:
        super().__init__()
        width = settings.width
        heads = settings.heads
        dropout = settings.dropout
        self.pre_norm = settings.pre_norm
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(2 + cross))
        self.attention = Attention(width, heads, settings.attention, positions, dropout=dropout)
        if cross:
            self.cross_attention = Attention(width, heads, settings.attention, dropout=dropout)
        self.feed_forward = feed_forward(width, settings.inner, nn.GELU(), 0)
        self.dropout = Dropout(dropout)

    def branch(self, number: int, x: Tensor, compute: Callable[[Tensor], Tensor]) -> Tensor:
        norm = self.norms[number]
        if self.pre_norm:
            return x + self.dropout(compute(norm(x)))
        return norm(x + self.dropout(compute(x)))

    def forward(
        self, x: Tensor, attention_mask: Tensor | None, memory: Tensor | None = None, memory_mask: Tensor | None = None
    ) -> Tensor:
        x = self.branch(0, x, lambda normed: self.attention(normed, attention_mask))
        if memory is not None:
            x = self.branch(1, x, lambda normed: self.cross_attention(normed, memory_mask, memory))
        return self.branch(-1, x, self.feed_forward)


class Encoder(nn.Module):
    """Its own norm comes before post-norm layers, and after pre-norm ones."""

    def __init__(self, settings: TransformerSettings, layers: int, positions: Positions | None = None) -> None:
        super().__init__()
        self.settings = settings
        self.positions = PositionConvolution(settings)
        self.norm = nn.LayerNorm(settings.width)
        self.dropout = Dropout(settings.dropout)
        self.layers = nn.ModuleList(TransformerLayer(settings, positions) for _ in range(layers))

    def forward(self, x: Tensor, lengths: Tensor, depth: int | None = None) -> Tensor:
        attention_mask = padding_mask(lengths, x.shape[1])
        x = self.positions(x.masked_fill(attention_mask[:, 0].mT, 0))
        x = self.dropout(x if self.settings.pre_norm else self.norm(x))
        for layer in surviving(list(self.layers)[:depth], self.settings.layer_drop, self.training):
            x = layer(x, attention_mask)
        return self.norm(x) if self.settings.pre_norm else x


class Symbols(nn.Module):
    """This is a decoder's way in and out."""

    def __init__(self, count: int, width: int, *, tied: bool) -> None:
        super().__init__()
        self.embed = nn.Embedding(count, width)
        self.project = nn.Linear(width, count, bias=False)
        for weight in (self.embed.weight, self.project.weight):
            nn.init.normal_(weight, std=width**-0.5)
        if tied:
            self.project.weight = self.embed.weight


class Decoder(nn.Module):
    """This is a stack of layers that attend to the symbols so far, and to the encoder's output."""

    def __init__(self, settings: TransformerSettings, layers: int, positions: Positions | None = None) -> None:
        super().__init__()
        self.settings = settings
        self.dropout = Dropout(settings.dropout)
        self.layers = nn.ModuleList(TransformerLayer(settings, positions, cross=True) for _ in range(layers))
        self.norm = nn.LayerNorm(settings.width) if settings.pre_norm else nn.Identity()

    def forward(self, symbols: Symbols, inputs: Tensor, memory: Tensor, lengths: Tensor) -> Tensor:
        """Returns the logits of each next symbol. Padded inputs need no mask, as only padding comes after them."""
        places = torch.arange(inputs.shape[1], device=inputs.device)
        width = self.settings.width
        x = symbols.embed(inputs) * width**0.5
        x = self.dropout(x + sinusoids(places, width).to(x.dtype))
        future = places > places[:, None]
        padding = padding_mask(lengths, memory.shape[1])
        for layer in surviving(self.layers, self.settings.layer_drop, self.training):
            x = layer(x, future, memory, padding)
        return symbols.project(self.norm(x))
