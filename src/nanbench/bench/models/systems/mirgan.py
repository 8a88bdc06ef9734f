"""MIR-GAN (Hu et al., 2023): audio-visual recognition on adversarially refined, modality-invariant frames."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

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

_BANDS = 26
_STACKED = 4
_PIXEL_MEAN = 0.421
_PIXEL_SPREAD = 0.165
_GAN_WEIGHT = 0.01
_MUTUAL_WEIGHT = 0.005
_MUTUAL_TEMPERATURE = 0.1
_SMOOTHING = 0.1


class Streams(NamedTuple):
    """Each is (batch, frames, width)."""

    sound: Tensor
    video: Tensor
    invariant: Tensor


class TwoStreamLayer(nn.Module):
    """Each modality attends to itself, and then to the other."""

    def __init__(self, config: MirGanSettings) -> None:
        super().__init__()
        self.sound = TransformerLayer(config, cross=True)
        self.video = TransformerLayer(config, cross=True)

    def forward(self, sound: Tensor, video: Tensor) -> tuple[Tensor, Tensor]:
        layers = (self.sound, self.video)
        streams = [layer.branch(0, x, layer.attention) for layer, x in zip(layers, (sound, video), strict=True)]
        normed = [layer.norms[1](x) for layer, x in zip(layers, streams, strict=True)]
        for own, layer in enumerate(layers):
            crossed = streams[own] + layer.dropout(layer.cross_attention(normed[own], None, normed[1 - own]))
            streams[own] = layer.branch(-1, crossed, layer.feed_forward)
        return streams[0], streams[1]


class Refinement(nn.Module):
    """This is what the fused stream takes from one modality."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.read = nn.Sequential(nn.Linear(width, width), FrameBatchNorm(width), nn.PReLU())
        self.gate = nn.Sequential(nn.Linear(2 * width, width), FrameBatchNorm(width), nn.Sigmoid())
        self.project = nn.Linear(width, width)

    def forward(self, fused: Tensor, modality: Tensor) -> Tensor:
        answer = self.read((fused @ modality.mT * fused.shape[-1] ** -0.5).softmax(-1) @ modality)
        return self.project(answer * self.gate(torch.cat([answer, fused], dim=-1)))


class GeneratorLayer(nn.Module):
    """This refines the invariant stream with what each modality has."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.sound = Refinement(width)
        self.video = Refinement(width)
        self.norm = nn.LayerNorm(width)

    def forward(self, fused: Tensor, sound: Tensor, video: Tensor) -> Tensor:
        return self.norm(fused + self.sound(fused, sound) + self.video(fused, video))


def mutual_information_nats(modality: Tensor, invariant: Tensor) -> Tensor:
    """Returns the mean cross-entropy of picking each frame's own time among the utterance's frames."""
    size, frames, _ = modality.shape
    times = torch.arange(frames, device=modality.device).expand(size, -1)
    return summed_cross_entropy(modality @ invariant.mT / _MUTUAL_TEMPERATURE, times) / (size * frames)


@contextmanager
def _buffers_kept(model: nn.Module) -> Iterator[None]:
    """Puts the buffers back afterwards, so that a batch norm counts each batch once."""
    before = [buffer.clone() for buffer in model.buffers()]
    try:
        yield
    finally:
        for buffer, value in zip(model.buffers(), before, strict=True):
            buffer.data.copy_(value)


class Model(HybridSystem):
    """This is the recogniser, with the generator and the discriminator that play over its streams."""

    Config = MirGanSettings
    needs_video = True

    def __init__(self, config: MirGanSettings, task: Task) -> None:
        super().__init__(config, task)
        self.config = config
        self.end = task.vocabulary
        self.has_ctc = config.ctc_weight > 0
        width = config.width
        self.lips = LipResNet(config.lips, nn.PReLU, stem_bias=False)
        self.project_sound = nn.Linear(_BANDS * _STACKED, width)
        self.project_video = nn.Linear(config.lips.channels[-1], width)
        self.fuse = nn.Sequential(nn.LayerNorm(2 * width), nn.Linear(2 * width, width))
        self.sound_positions = PositionConvolution(config)
        self.video_positions = PositionConvolution(config)
        self.two_stream = nn.ModuleList(TwoStreamLayer(config) for _ in range(config.two_stream_layers))
        self.sound_norm = nn.LayerNorm(width)
        self.video_norm = nn.LayerNorm(width)
        self.generator = nn.ModuleList(GeneratorLayer(width) for _ in range(config.generator_layers))
        self.encoder = Encoder(config, config.encoder_layers)
        decoder = config.model_copy(update={"heads": config.decoder_heads, "layer_drop": 0})
        self.decoder, self.symbols = Decoder(decoder, config.decoder_layers), Symbols(self.end + 1, width, tied=True)
        self.discriminator = Discriminator(width, config.adversary)
        if self.has_ctc:
            self.head = nn.Linear(width, task.vocabulary)

    def _streams(self, batch: Batch, lengths: Tensor) -> Streams:
        config = self.config
        frames = batch["mouths"].shape[1]
        mel = log_mel(batch["sound"], _BANDS)
        stacked = F.pad(mel.mT, (0, _STACKED * frames - mel.shape[1]), "replicate").mT.reshape(len(mel), frames, -1)
        pixels = (
            view_mouths(batch["mouths"], lengths, config.lips, augment=self.training) - _PIXEL_MEAN
        ) / _PIXEL_SPREAD
        sound = self.project_sound(F.layer_norm(stacked, stacked.shape[-1:]).to(self.dtype))
        video = self.project_video(self.lips(pixels.to(self.dtype)))
        sound, video = (scale_gradient(x, config.front_end_gradient) for x in (sound, video))
        return self.refine(self.fuse(torch.cat([sound, video], dim=-1)), sound, video)

    def refine(self, fused: Tensor, sound: Tensor, video: Tensor) -> Streams:
        sound = self.sound_positions(sound)
        video = self.video_positions(video)
        for layer in surviving(self.two_stream, self.config.layer_drop, self.training):
            sound, video = layer(sound, video)
        sound = self.sound_norm(sound)
        video = self.video_norm(video)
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

    def _without_graph(self, batch: Batch) -> Any:
        """The backward pass computes it again. Otherwise every batch's graph would wait for the second phase."""
        return checkpoint(self, batch, use_reentrant=False, context_fn=lambda: (nullcontext(), _buffers_kept(self)))

    def discriminator_loss(self, streams: Streams) -> Tensor:
        sound, video, invariant = (x.detach() for x in streams)
        confusion = self.discriminator(sound, as_sound=True, as_video=False)
        confusion = confusion + self.discriminator(video, as_sound=False, as_video=True)
        if self.config.adversary.rewards_certainty:
            confusion = confusion - self.discriminator(invariant, as_sound=True, as_video=True)
        return _GAN_WEIGHT * confusion / len(sound)

    def generator_loss(self, streams: Streams) -> Tensor:
        """Returns what the second phase adds to the recognition loss."""
        weights: dict[str, Tensor] = dict(self.discriminator.named_parameters())
        if self.config.adversary.frozen_in_second_phase:
            weights = {name: weight.detach() for name, weight in weights.items()}
        both = {"as_sound": True, "as_video": True}
        certainty = torch.func.functional_call(self.discriminator, weights, (streams.invariant,), both)
        mutual = sum(mutual_information_nats(x, streams.invariant) for x in (streams.sound, streams.video))
        return _GAN_WEIGHT * (certainty / len(streams.sound)) + _MUTUAL_WEIGHT * mutual

    def losses(self, batch: Batch, step: Step) -> Iterator[Loss]:
        """Takes one forward pass, and two steps: the discriminator's, then everyone's."""
        config = self.config
        size = len(batch["sound"])
        with torch.set_grad_enabled(step.progress >= config.frozen_encoder):
            streams, memory, lengths = self._without_graph(batch) if step.accumulating else self(batch)
        yield Loss(self.discriminator_loss(streams), size)

        # The discriminator has just been stepped, so it judges the invariant stream afresh.
        adversarial = self.generator_loss(streams)
        recognition = (1 - config.ctc_weight) * self.decoder_nats(batch, memory, lengths, _SMOOTHING)
        if self.has_ctc:
            ctc = ctc_nats(log_probabilities(self.head(memory)), lengths, batch).sum()
            recognition = recognition + config.ctc_weight * ctc
        yield Loss(recognition + adversarial, size)
