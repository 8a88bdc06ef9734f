"""The visual front end: a 3D convolution, then a ResNet on each frame."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nanbench.bench.config.layers import (
    LipSettings,
)
from nanbench.bench.corpora.clip import FRAME_RATE, MOUTH_SIZE
from nanbench.bench.models.features import random_spans


def view_mouths(mouths: Tensor, lengths: Tensor, settings: LipSettings, *, augment: bool) -> Tensor:
    """Turns (batch, frames, 96, 96) bytes to cropped floats in [0, 1]."""
    height, width = settings.crop
    clips = []
    for clip in mouths:
        top = (MOUTH_SIZE - height) // 2
        left = (MOUTH_SIZE - width) // 2
        if augment:
            top += int(torch.randint(-min(top, settings.shift), min(top, settings.shift) + 1, ()))
            left += int(torch.randint(-min(left, settings.shift), min(left, settings.shift) + 1, ()))
        clip = clip[:, top : top + height, left : left + width]
        clips.append(clip.flip(-1) if augment and torch.rand(()) < settings.flip else clip)
    video = F.avg_pool2d(torch.stack(clips).float(), settings.shrink) / 255
    if not (augment and settings.mask_frames):
        return video
    frames = video.shape[1]
    masked = random_spans(lengths, frames, torch.full_like(lengths, settings.mask_frames), frames // FRAME_RATE)
    return torch.where(masked[..., None, None], video.sum(1, keepdim=True) / lengths[:, None, None, None], video)


class _ResidualBlock(nn.Module):
    """This is ResNet's basic block of two convolutions."""

    def __init__(self, channels: int, out_channels: int, activation: Callable[[int], nn.Module]) -> None:
        super().__init__()
        stride = 1 if channels == out_channels else 2
        self.branch = nn.Sequential(
            nn.Conv2d(channels, out_channels, 3, stride, 1, bias=False),
            nn.BatchNorm2d(out_channels),
            activation(out_channels),
            nn.Conv2d(out_channels, out_channels, 3, 1, 1, bias=False),
            nn.BatchNorm2d(out_channels),
        )
        self.shortcut: nn.Module = nn.Identity()
        if stride > 1:
            projection = nn.Conv2d(channels, out_channels, 1, stride, bias=False)
            self.shortcut = nn.Sequential(projection, nn.BatchNorm2d(out_channels))
        self.activation = activation(out_channels)

    def forward(self, x: Tensor) -> Tensor:
        return self.activation(self.branch(x) + self.shortcut(x))


class LipResNet(nn.Module):
    """This turns each video frame into one vector."""

    def __init__(self, settings: LipSettings, activation: Callable[[int], nn.Module], *, stem_bias: bool) -> None:
        super().__init__()
        self.span, kernel = settings.stem_kernel
        first = settings.channels[0]
        # The 3D convolution of a grey video is a 2D one whose channels are neighbouring frames, and that is faster.
        self.stem = nn.Sequential(
            nn.Conv2d(self.span, first, kernel, 2, kernel // 2, bias=stem_bias),
            nn.BatchNorm2d(first),
            activation(first),
            nn.MaxPool2d(3, 2, 1),
        )
        widths = [width for width in settings.channels for _ in range(settings.blocks)]
        pairs = zip([first, *widths], widths, strict=False)
        self.blocks = nn.Sequential(*(_ResidualBlock(before, after, activation) for before, after in pairs))

    def forward(self, video: Tensor) -> Tensor:
        """Turns (batch, frames, height, width) to (batch, frames, channels)."""
        padded = F.pad(video, (0, 0, 0, 0, self.span // 2, (self.span - 1) // 2))
        neighbours = padded.unfold(1, self.span, 1).flatten(0, 1).contiguous().permute(0, 3, 1, 2)
        return self.blocks(self.stem(neighbours)).mean((2, 3)).unflatten(0, video.shape[:2])
