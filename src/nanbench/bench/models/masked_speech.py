"""wav2vec 2.0's front end and span masks, which Speech2C shares."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nanbench.bench.config.layers import FrontEndSettings, MaskSettings
from nanbench.bench.models.dropout import Dropout
from nanbench.bench.models.features import HOP, log_mel
from nanbench.bench.models.system import Batch
from nanbench.bench.models.transformer import scale_gradient
from nanbench.precision.policy import at_least_fp32, no_autocast

TEMPERATURE = 0.1
FEATURE_PENALTY = 10
_BANDS = 80


def span_mask(lengths: Tensor, size: int, rate: float, span: int, at_least: int = 0) -> Tensor:
    """Returns (batch, size): true in spans whose starts are drawn without replacement."""
    counts = (rate * lengths + torch.rand(len(lengths), device=lengths.device)).long().clamp(min=at_least)
    places = torch.arange(size, device=lengths.device)
    fits = places <= (lengths[:, None] - span).clamp(min=0)
    ranks = torch.rand(len(lengths), size, device=lengths.device).masked_fill(~fits, 2).argsort(1).argsort(1)
    starts = (ranks < counts[:, None]) & fits
    return F.max_pool1d(F.pad(starts.float(), (span - 1, 0)), span, 1).bool() & (places < lengths[:, None])


def cosine_logits(predictions: Tensor, candidates: Tensor) -> Tensor:
    """Compares each prediction with each candidate in fp32, and returns the model's dtype."""
    with no_autocast():
        left, right = (F.normalize(at_least_fp32(x), dim=-1, eps=1e-8) for x in (predictions, candidates))
        return (left @ right.mT / TEMPERATURE).to(predictions.dtype)


def contrastive_nats(target: Tensor, others: Tensor, duplicate: Tensor, fill: float | None) -> Tensor:
    """The target's logit comes first. A candidate that equals it gets a deliberate, harmless -inf."""
    logits = torch.cat([target, others.masked_fill(duplicate, -torch.inf if fill is None else fill)], dim=-1)
    return -at_least_fp32(logits).log_softmax(-1)[..., 0].sum()


class Features(NamedTuple):
    """These are the front end's frames, before and after their norm."""

    normed: Tensor  # (batch, frames at 50 Hz, channels)
    lengths: Tensor
    raw: Tensor  # before the norm

    @property
    def mean_square(self) -> Tensor:
        return at_least_fp32(self.raw).square().mean()


class MaskedFrontEnd(nn.Module):
    """This turns sound into frames, and masks some of them for the encoder."""

    def __init__(self, settings: FrontEndSettings, masks: MaskSettings, width: int, dropout: float) -> None:
        super().__init__()
        self.settings = settings
        self.masks = masks
        inputs = (1 if settings.input == "waveform" else _BANDS, *settings.channels)
        shapes = zip(inputs, settings.channels, settings.kernels, settings.strides, strict=False)
        convolutions = [nn.Conv1d(*shape, bias=False) for shape in shapes]
        for convolution in convolutions:
            nn.init.kaiming_normal_(convolution.weight)
        self.convolutions = nn.ModuleList(convolutions)
        self.first_norm = nn.GroupNorm(settings.channels[0], settings.channels[0])
        self.norm = nn.LayerNorm(settings.channels[-1])
        self.project = nn.Linear(settings.channels[-1], width)
        self.dropout = Dropout(dropout)
        self.mask_vector = nn.Parameter(torch.rand(width))

    def forward(self, batch: Batch, *, pretraining: bool) -> Features:
        x = batch["sound"][:, None]
        lengths = batch["samples"]
        if self.settings.input == "log_mel":
            x = log_mel(batch["sound"], _BANDS, floor=1e-5).mT
            lengths = lengths // HOP + 1
        gradient = self.settings.pretraining_gradient if pretraining else self.settings.finetuning_gradient
        with torch.set_grad_enabled(torch.is_grad_enabled() and gradient > 0):
            x = x.to(self.mask_vector.dtype)
            for number, convolution in enumerate(self.convolutions):
                x = F.gelu(convolution(x) if number else self._fp32_group_norm(convolution(x)))
                lengths = (lengths - self.settings.kernels[number]) // self.settings.strides[number] + 1
        x = scale_gradient(x, gradient)
        return Features(self.norm(x.mT), lengths, x)

    def _fp32_group_norm(self, x: Tensor) -> Tensor:
        weight = at_least_fp32(self.first_norm.weight)
        bias = at_least_fp32(self.first_norm.bias)
        return F.group_norm(at_least_fp32(x), len(weight), weight, bias).to(x.dtype)

    def pretraining_mask(self, features: Features) -> Tensor:
        return span_mask(
            features.lengths, features.normed.shape[1], self.masks.pretraining, self.masks.span, at_least=2
        )

    def encoder_input(self, features: Features, masked: Tensor | None = None) -> Tensor:
        """Returns the encoder's input, with these frames masked.

        Given none, training draws the masks of fine-tuning.
        """
        x = self.dropout(self.project(features.normed))
        masks = self.masks
        if masked is not None:
            return torch.where(masked[..., None], self.mask_vector.to(x.dtype), x)
        if not self.training:
            return x
        in_time = span_mask(features.lengths, x.shape[1], masks.finetuning, masks.span)
        in_channels = span_mask(
            torch.full_like(features.lengths, x.shape[2]), x.shape[2], masks.channels, masks.channel_span
        )
        return torch.where(in_time[..., None], self.mask_vector.to(x.dtype), x).masked_fill(in_channels[:, None], 0)
