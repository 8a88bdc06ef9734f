"""The Audio-Visual Efficient Conformer (Burchi and Timofte, 2023), for sound, lips or both."""

from collections.abc import Iterator
from typing import NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nanbench.bench.config.layers import (
    LipSettings,
)
from nanbench.bench.config.systems import (
    AvecSettings,
    StackSettings,
)
from nanbench.bench.corpora.clip import SAMPLES_PER_FRAME
from nanbench.bench.models.attention import Attention, PatchAttention, padding_mask
from nanbench.bench.models.conformer import ConformerBlock, FrameBatchNorm
from nanbench.bench.models.ctc import CtcSystem, ctc_nats, log_probabilities
from nanbench.bench.models.dropout import Dropout
from nanbench.bench.models.features import HOP, log_mel, spec_augment
from nanbench.bench.models.lips import LipResNet, view_mouths
from nanbench.bench.models.positions import RelativePositions
from nanbench.bench.models.system import Batch, Loss, Step, Task

_BANDS = 80


class Frames(NamedTuple):
    """These are a batch's frames, with the length of each clip."""

    values: Tensor  # (batch, frames, width)
    lengths: Tensor


class SoundFrontEnd(nn.Module):
    """This turns sound into log-mel frames, and subsamples them."""

    def __init__(self, config: AvecSettings, width: int) -> None:
        super().__init__()
        self.spec_augment = config.spec_augment
        self.convolution = nn.Conv2d(1, config.sound_channels, 3, 2, 1)
        self.norm = FrameBatchNorm(config.sound_channels)
        self.project = nn.Linear(config.sound_channels * _BANDS // 2, width)

    def forward(self, batch: Batch) -> Frames:
        features = log_mel(batch["sound"], _BANDS)
        lengths = batch["samples"] // HOP + 1
        if self.training:
            features = spec_augment(features, lengths, self.spec_augment)
        image = features[..., None].to(self.project.weight.dtype).permute(0, 3, 1, 2)  # channels last
        x = self.convolution(image).permute(0, 2, 3, 1).flatten(1, 2)
        x = F.silu(self.norm(x)).view(len(x), -1, self.project.in_features)
        return Frames(self.project(x), (lengths + 1) // 2)


class VideoFrontEnd(nn.Module):
    """This turns mouths into one vector for each video frame."""

    def __init__(self, settings: LipSettings, width: int) -> None:
        super().__init__()
        self.settings = settings
        self.resnet = LipResNet(settings, lambda _: nn.ReLU(inplace=True), stem_bias=True)
        self.project = nn.Linear(settings.channels[-1], width)

    def forward(self, batch: Batch) -> Frames:
        lengths = batch["samples"] // SAMPLES_PER_FRAME + 1
        video = 2 * view_mouths(batch["mouths"], lengths, self.settings, augment=self.training) - 1
        return Frames(self.project(self.resnet(video.to(self.project.weight.dtype))), lengths)


class IntermediateCtc(nn.Module):
    """This predicts the units from a middle layer, and feeds that guess back."""

    def __init__(self, width: int, vocabulary: int) -> None:
        super().__init__()
        self.predict = nn.Linear(width, vocabulary)
        self.feed_back = nn.Linear(vocabulary, width)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        logits = self.predict(x)
        return x + self.feed_back(logits.softmax(-1)), logits


class Stack(nn.Module):
    """Stages of blocks. The last block of each stage but the final one widens and downsamples."""

    def __init__(self, stack: StackSettings, config: AvecSettings, vocabulary: int, patch: int = 1) -> None:
        super().__init__()
        self.dropout = Dropout(config.dropout)
        self.blocks = nn.ModuleList()
        self.intermediate = nn.ModuleDict()
        for stage, (width, count) in enumerate(zip(stack.widths, stack.blocks, strict=True)):
            for index in range(count):
                closes_stage = index == count - 1 and stage < len(stack.strides)
                out_width, stride = (stack.widths[stage + 1], stack.strides[stage]) if closes_stage else (width, 1)
                self.blocks.append(_block(config, width, out_width, stride, patch if stage == 0 else 1))
                if len(self.blocks) in stack.intermediate:
                    self.intermediate[str(len(self.blocks))] = IntermediateCtc(out_width, vocabulary)

    def forward(self, frames: Frames) -> tuple[Frames, list[Frames]]:
        """Returns the output, and the logits of each intermediate CTC."""
        x = self.dropout(frames.values)
        lengths = frames.lengths
        heads = []
        for number, block in enumerate(self.blocks, 1):
            x = block(x, padding_mask(lengths, x.shape[1]))
            lengths = (lengths - 1) // cast(ConformerBlock, block).stride + 1
            if str(number) in self.intermediate:
                x, logits = self.intermediate[str(number)](x)
                heads.append(Frames(logits, lengths))
        return Frames(x, lengths), heads


def _block(config: AvecSettings, width: int, out_width: int, stride: int, patch: int) -> ConformerBlock:
    plain = Attention(width, config.heads, config.attention, RelativePositions(width, config.heads, query_biases=False))
    attention = plain if patch == 1 else PatchAttention(plain, patch, hide_padded_queries=config.hide_padded_queries)
    return ConformerBlock(
        attention,
        width,
        out_width,
        expansion=4,
        kernel=config.kernel,
        dropout=config.dropout,
        stride=stride,
        epsilon=1e-6,
    )


class Model(CtcSystem):
    """This encodes each stream, fuses them if there are two, and reads the result by CTC."""

    Config = AvecSettings

    def __init__(self, config: AvecSettings, task: Task) -> None:
        super().__init__(config, task)
        self.needs_video = config.video is not None
        self.streams = nn.ModuleDict()
        widths = []
        if config.sound:
            front_end = SoundFrontEnd(config, config.sound.widths[0])
            self.streams["sound"] = nn.Sequential(front_end, Stack(config.sound, config, task.vocabulary, config.patch))
            widths.append(config.sound.widths[-1])
        if config.video:
            lips = VideoFrontEnd(config.lips, config.video.widths[0])
            self.streams["video"] = nn.Sequential(lips, Stack(config.video, config, task.vocabulary))
            widths.append(config.video.widths[-1])
        self.joint = None
        if config.joint:
            width = config.joint.widths[0]
            self.fusion = nn.Sequential(nn.Linear(sum(widths), 4 * width), nn.SiLU(), nn.Linear(4 * width, width))
            self.joint = Stack(config.joint, config, task.vocabulary)
            widths.append(config.joint.widths[-1])
        self.head = nn.Linear(widths[-1], task.vocabulary)

    def forward(self, batch: Batch) -> list[Frames]:
        """Returns the logits of every CTC head, the final one last."""
        outputs = [stream(batch) for stream in self.streams.values()]
        if self.joint is not None:
            fused = self.fusion(torch.cat([frames.values for frames, _ in outputs], dim=-1))
            outputs.append(self.joint(Frames(fused, outputs[0][0].lengths)))
        final = outputs[-1][0]
        return [head for _, heads in outputs for head in heads] + [Frames(self.head(final.values), final.lengths)]

    def losses(self, batch: Batch, step: Step) -> Iterator[Loss]:
        *intermediate, final = (
            ctc_nats(log_probabilities(logits), lengths, batch).mean() for logits, lengths in self(batch)
        )
        yield Loss(final / 2 + sum(intermediate) / 6 if intermediate else final)

    def ctc_log_probs(self, batch: Batch) -> tuple[Tensor, Tensor]:
        logits, lengths = self(batch)[-1]
        return log_probabilities(logits), lengths
