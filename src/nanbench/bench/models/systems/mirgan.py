"""MIR-GAN (Hu et al., 2023): audio-visual recognition on adversarially refined, modality-invariant frames."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nanbench.bench.config.systems import (
    MirGanSettings,
)
from nanbench.bench.corpora.clip import SAMPLES_PER_FRAME
from nanbench.bench.models.adversary import Discriminator
from nanbench.bench.models.conformer import FrameBatchNorm
from nanbench.bench.models.ctc import ctc_nats, log_probabilities
from nanbench.bench.models.features import log_mel
from nanbench.bench.models.hybrid import HybridSystem, summed_cross_entropy
from nanbench.bench.models.lips import LipResNet, view_mouths
from nanbench.bench.models.system import Batch, Loss, Step, Task
from nanbench.bench.models.transformer import (
    Decoder,
    Encoder,
    PositionConvolution,
    Symbols,
    TransformerLayer,
    scale_gradient,
    surviving,
)

_BANDS, _STACKED = 26, 4
_PIXEL_MEAN, _PIXEL_SPREAD = 0.421, 0.165
_GAN_WEIGHT, _MUTUAL_WEIGHT, _MUTUAL_TEMPERATURE, _SMOOTHING = 0.01, 0.005, 0.1, 0.1


class Streams(NamedTuple):
    """Each is (batch, frames, width)."""

    sound: Tensor
    video: Tensor
    invariant: Tensor


class TwoStreamLayer(nn.Module):
    def __init__(self, config: MirGanSettings) -> None:
        super().__init__()
        self.sound, self.video = TransformerLayer(config, cross=True), TransformerLayer(config, cross=True)

    def forward(self, sound: Tensor, video: Tensor) -> tuple[Tensor, Tensor]:
        layers = (self.sound, self.video)
        streams = [layer.branch(0, x, layer.attention) for layer, x in zip(layers, (sound, video), strict=True)]
        normed = [layer.norms[1](x) for layer, x in zip(layers, streams, strict=True)]
        for own, layer in enumerate(layers):
            crossed = streams[own] + layer.dropout(layer.cross_attention(normed[own], None, normed[1 - own]))
            streams[own] = layer.branch(-1, crossed, layer.feed_forward)
        return streams[0], streams[1]


class Refinement(nn.Module):
    """What the fused stream takes from one modality."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.read = nn.Sequential(nn.Linear(width, width), FrameBatchNorm(width), nn.PReLU())
        self.gate = nn.Sequential(nn.Linear(2 * width, width), FrameBatchNorm(width), nn.Sigmoid())
        self.project = nn.Linear(width, width)

    def forward(self, fused: Tensor, modality: Tensor) -> Tensor:
        answer = self.read((fused @ modality.mT * fused.shape[-1] ** -0.5).softmax(-1) @ modality)
        return self.project(answer * self.gate(torch.cat([answer, fused], dim=-1)))


class GeneratorLayer(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.sound, self.video, self.norm = Refinement(width), Refinement(width), nn.LayerNorm(width)

    def forward(self, fused: Tensor, sound: Tensor, video: Tensor) -> Tensor:
        return self.norm(fused + self.sound(fused, sound) + self.video(fused, video))


def mutual_information_nats(modality: Tensor, invariant: Tensor) -> Tensor:
    """The mean cross-entropy of picking each frame's own time among the utterance's frames."""
    size, frames, _ = modality.shape
    times = torch.arange(frames, device=modality.device).expand(size, -1)
    return summed_cross_entropy(modality @ invariant.mT / _MUTUAL_TEMPERATURE, times) / (size * frames)


class Model(HybridSystem):
    Config = MirGanSettings
    needs_video = True

    def __init__(self, config: MirGanSettings, task: Task) -> None:
        super().__init__(config, task)
        self.config, self.end, self.has_ctc = config, task.vocabulary, config.ctc_weight > 0
        width = config.width
        self.lips = LipResNet(config.lips, nn.PReLU, stem_bias=False)
        self.project_sound = nn.Linear(_BANDS * _STACKED, width)
        self.project_video = nn.Linear(config.lips.channels[-1], width)
        self.fuse = nn.Sequential(nn.LayerNorm(2 * width), nn.Linear(2 * width, width))
        self.sound_positions, self.video_positions = PositionConvolution(config), PositionConvolution(config)
        self.two_stream = nn.ModuleList(TwoStreamLayer(config) for _ in range(config.two_stream_layers))
        self.sound_norm, self.video_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.generator = nn.ModuleList(GeneratorLayer(width) for _ in range(config.generator_layers))
        self.encoder = Encoder(config, config.encoder_layers)
        decoder = config.model_copy(update={"heads": config.decoder_heads, "layer_drop": 0})
        self.decoder, self.symbols = Decoder(decoder, config.decoder_layers), Symbols(self.end + 1, width, tied=True)
        self.discriminator = Discriminator(width, config.adversary)
        if self.has_ctc:
            self.head = nn.Linear(width, task.vocabulary)

    def _streams(self, batch: Batch, lengths: Tensor) -> Streams:
        config, frames = self.config, batch["mouths"].shape[1]
        mel = log_mel(batch["sound"], _BANDS)
        stacked = F.pad(mel.mT, (0, _STACKED * frames - mel.shape[1]), "replicate").mT.reshape(len(mel), frames, -1)
        pixels = (
            view_mouths(batch["mouths"], lengths, config.lips, augment=self.training) - _PIXEL_MEAN
        ) / _PIXEL_SPREAD
        sound = self.project_sound(F.layer_norm(stacked, stacked.shape[-1:]).to(self.dtype))
        video = self.project_video(self.lips(pixels.to(self.dtype)))
        sound, video = (scale_gradient(x, config.front_end_gradient) for x in (sound, video))

        fused = self.fuse(torch.cat([sound, video], dim=-1))
        sound, video = self.sound_positions(sound), self.video_positions(video)
        for layer in surviving(self.two_stream, config.layer_drop, self.training):
            sound, video = layer(sound, video)
        sound, video = self.sound_norm(sound), self.video_norm(video)
        for layer in self.generator:
            fused = layer(fused, sound, video)
        return Streams(sound, video, fused)

    def forward(self, batch: Batch) -> tuple[Streams, Tensor, Tensor]:
        lengths = batch["samples"] // SAMPLES_PER_FRAME + 1
        streams = self._streams(batch, lengths)
        return streams, self.encoder(streams.sound + streams.video + streams.invariant, lengths), lengths

    def encode(self, batch: Batch) -> tuple[Tensor, Tensor]:
        return self(batch)[1:]

    def ctc_logits(self, memory: Tensor) -> Tensor:
        return self.head(memory)

    def decoder_logits(self, inputs: Tensor, memory: Tensor, lengths: Tensor) -> Tensor:
        return self.decoder(self.symbols, inputs, memory, lengths)

    def losses(self, batch: Batch, step: Step) -> Iterator[Loss]:
        """One forward pass, and two steps: the discriminator's, then everyone's."""
        config, size = self.config, len(batch["sound"])
        with torch.set_grad_enabled(step.progress >= config.frozen_encoder):
            streams, memory, lengths = self(batch)

        sound, video, invariant = (x.detach() for x in streams)
        confusion = self.discriminator(sound, as_sound=True, as_video=False)
        confusion = confusion + self.discriminator(video, as_sound=False, as_video=True)
        if config.adversary.rewards_certainty:
            confusion = confusion - self.discriminator(invariant, as_sound=True, as_video=True)
        yield Loss(_GAN_WEIGHT * confusion / size, size)

        # The discriminator has just been stepped, so it judges the invariant stream afresh.
        weights: dict[str, Tensor] = dict(self.discriminator.named_parameters())
        if config.adversary.frozen_in_second_phase:
            weights = {name: weight.detach() for name, weight in weights.items()}
        both = {"as_sound": True, "as_video": True}
        generator = torch.func.functional_call(self.discriminator, weights, (streams.invariant,), both) / size
        mutual = sum(mutual_information_nats(x, streams.invariant) for x in (streams.sound, streams.video))
        recognition = (1 - config.ctc_weight) * self.decoder_nats(batch, memory, lengths, _SMOOTHING)
        if self.has_ctc:
            ctc = ctc_nats(log_probabilities(self.head(memory)), lengths, batch).sum()
            recognition = recognition + config.ctc_weight * ctc
        yield Loss(recognition + _GAN_WEIGHT * generator + _MUTUAL_WEIGHT * mutual, size)
