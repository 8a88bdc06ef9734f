"""Log-mel features and SpecAugment. The filters are no buffers, so a whole-model half run leaves them in fp32."""

import functools
from collections.abc import Iterable

import torch
import torchaudio
from torch import Tensor, nn

from nanbench.bench.config.layers import (
    SpecAugment,
)
from nanbench.bench.corpora.clip import SAMPLE_RATE
from nanbench.precision.policy import no_autocast

FFT = 512
WINDOW = 400
HOP = 160


@functools.cache
def mel_transform(bands: int, device: torch.device) -> torchaudio.transforms.MelSpectrogram:
    return torchaudio.transforms.MelSpectrogram(SAMPLE_RATE, FFT, WINDOW, HOP, n_mels=bands).to(device)


def log_mel(sound: Tensor, bands: int = 80, floor: float = 1e-9) -> Tensor:
    """Turns (batch, samples) to (batch, samples // 160 + 1, bands)."""
    transform = mel_transform(bands, sound.device)
    with no_autocast():
        window = transform.spectrogram.window
        spectrum = torch.stft(sound.float(), FFT, HOP, WINDOW, window, return_complex=True).mT
        power = torch.add(*torch.view_as_real(spectrum).square_().unbind(-1))  # several times faster than abs()
        return (power @ transform.mel_scale.fb + floor).log()


class Standardiser(nn.Module):
    """It keeps each band's mean and spread over the training set."""

    mean: Tensor
    spread: Tensor

    def __init__(self, bands: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(bands))
        self.register_buffer("spread", torch.ones(bands))

    def fit(self, batches: Iterable[tuple[Tensor, Tensor]]) -> None:
        """Each batch is (batch, frames, bands) and its lengths."""
        frames = torch.cat(
            [clip[:length] for clips, lengths in batches for clip, length in zip(clips, lengths, strict=True)]
        )
        self.mean = frames.mean(0)
        self.spread = frames.std(0).clamp(min=1e-3)

    def forward(self, features: Tensor) -> Tensor:
        return (features - self.mean) / self.spread

    def undo(self, features: Tensor) -> Tensor:
        return features * self.spread + self.mean


def random_spans(lengths: Tensor, size: int, longest: Tensor, count: int) -> Tensor:
    """Returns (batch, size): true inside `count` spans of each row, each up to `longest` and within its length."""
    widths = (torch.rand(len(lengths), count, device=lengths.device) * (longest[:, None] + 1)).floor()
    starts = (torch.rand_like(widths) * (lengths[:, None] - widths + 1).clamp(min=0)).floor()
    places = torch.arange(size, device=lengths.device)
    return ((places >= starts[..., None]) & (places < (starts + widths)[..., None])).any(1)


def spec_augment(features: Tensor, lengths: Tensor, settings: SpecAugment) -> Tensor:
    """features: (batch, frames, bands). torchaudio's masks would be sized by the padding, not by each clip."""
    _, frames, bands = features.shape
    every = torch.ones_like(lengths)
    in_time = random_spans(lengths, frames, lengths * settings.time_share, settings.time_masks)
    in_bands = random_spans(every * bands, bands, every * settings.band_width, settings.band_masks)
    return torch.where(in_time[:, :, None] | in_bands[:, None], features.mean((1, 2), keepdim=True), features)
