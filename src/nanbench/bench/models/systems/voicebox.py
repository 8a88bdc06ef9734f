"""Voicebox (Le et al., 2023): conditional flow matching on masked mel frames."""

import math
from collections.abc import Iterable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nanbench.bench.config.schema import Decoding
from nanbench.bench.config.systems import (
    VoiceboxSettings,
)
from nanbench.bench.models.conformer import TimeConvolution
from nanbench.bench.models.features import HOP, Standardiser, log_mel
from nanbench.bench.models.flow_transformer import FlowTransformer
from nanbench.bench.models.system import Batch, Loss, Step, System, Task, Transcripts
from nanbench.bench.models.vocoder import griffin_lim
from nanbench.errors import InputError
from nanbench.precision.policy import at_least_fp32, no_autocast

_BANDS = 80
_FLOOR = 1e-5
_KERNEL = 31
_HIDE_ALL = 0.3
_SHORTEST_SPAN = 0.7
_DROP_CONDITIONS = 0.2


def _mel(batch: Batch) -> tuple[Tensor, Tensor]:
    return log_mel(batch["sound"], _BANDS, _FLOOR), batch["samples"] // HOP + 1


def hidden_frames(lengths: Tensor, frames: int) -> Tensor:
    """Returns (batch, frames): the whole clip, or one span of 70 to 100% of it."""
    whole, share, place = torch.rand(3, len(lengths), device=lengths.device)
    spans = torch.where(whole < _HIDE_ALL, lengths, (lengths * (_SHORTEST_SPAN + (1 - _SHORTEST_SPAN) * share)).ceil())
    starts = (place * (lengths - spans)).floor()[:, None]
    places = torch.arange(frames, device=lengths.device)
    return (places >= starts) & (places < starts + spans[:, None])


class Model(System):
    """This learns to fill in mel frames. A recogniser judges what it generates."""

    Config = VoiceboxSettings
    measured_part = "standardiser"
    baseline = ("the best linear guess from the noisy value", math.pi / 2)

    def __init__(self, config: VoiceboxSettings, task: Task) -> None:
        super().__init__(config, task)
        if config.conditioned and not task.labels:
            raise InputError('A conditioned Voicebox needs "labels". Set them, or "model.conditioned" to false.')
        self.conditioned = config.conditioned
        self.task = task
        self.null_label = task.labels
        self.standardiser = Standardiser(_BANDS)
        self.embed_frames = nn.Linear(_BANDS, config.width)
        if config.conditioned:
            self.embed_labels = nn.Embedding(task.labels + 1, config.label_width)
        self.join = nn.Linear(2 * config.width + config.conditioned * config.label_width, config.width)
        self.positions = TimeConvolution(config.width, _KERNEL, config.width)
        self.transformer = FlowTransformer(config)
        self.head = nn.Linear(config.width, _BANDS, bias=False)

    def measure_data(self, batches: Iterable[Batch]) -> None:
        self.standardiser.fit(map(_mel, batches))

    def forward(self, noisy: Tensor, context: Tensor, labels: Tensor | None, times: Tensor, lengths: Tensor) -> Tensor:
        """Returns the velocity, shaped as `noisy`: (batch, frames, bands)."""
        parts = [self.embed_frames(frames.to(self.dtype)) for frames in (noisy, context)]
        if labels is not None:
            parts.append(self.embed_labels(labels))
        padding = torch.arange(noisy.shape[1], device=noisy.device) >= lengths[:, None]
        x = self.join(torch.cat(parts, dim=-1)).masked_fill(padding[..., None], 0)
        return at_least_fp32(self.head(self.transformer(x + F.gelu(self.positions(x)), times, lengths)))

    def losses(self, batch: Batch, step: Step) -> Iterator[Loss]:
        yield Loss(self._squared_errors(batch).mean())

    def held_out_loss(self, batch: Batch) -> Loss:
        return Loss(self._squared_errors(batch).sum(), len(batch["sound"]))

    def _squared_errors(self, batch: Batch) -> Tensor:
        """Returns (batch,): the mean over each clip's hidden frames."""
        mel, lengths = _mel(batch)
        clean = self.standardiser(mel)
        noise = torch.randn_like(clean)
        hidden = hidden_frames(lengths, clean.shape[1])
        times, chance = torch.rand(2, len(clean), device=clean.device)
        dropped = (chance < _DROP_CONDITIONS)[:, None]
        context = clean.masked_fill((hidden | dropped)[..., None], 0)
        labels = batch["labels"].masked_fill(dropped, self.null_label) if self.conditioned else None
        velocity = self(noise + times[:, None, None] * (clean - noise), context, labels, times, lengths)
        errors = (velocity - (clean - noise)).square().mean(-1)
        return errors.masked_fill(~hidden, 0).sum(1) / hidden.sum(1)

    def generate(self, labels: Tensor, lengths: Tensor, steps: int, guidance: float) -> Tensor:
        """Makes log-mel frames from the labels and noise alone, by the midpoint rule. There is no context to copy."""
        x = torch.randn(*labels.shape, _BANDS, device=labels.device)
        context = torch.zeros_like(x)
        null = torch.full_like(labels, self.null_label)

        def velocity(at: Tensor, time: float) -> Tensor:
            times = torch.full((len(at),), time, device=at.device)
            steered = self(at, context, labels, times, lengths)
            if guidance:
                return steered + guidance * (steered - self(at, context, null, times, lengths))
            return steered

        for step in range(steps):
            x = x + velocity(x + velocity(x, step / steps) / (2 * steps), (step + 0.5) / steps) / steps
        return self.standardiser.undo(x)

    def transcribe(self, batch: Batch, decoding: Decoding) -> dict[str, Transcripts]:
        """Returns what the judge hears in the samples, and for scale: the true mel, null labels and the real sound."""
        if not (self.conditioned and self.task.judge):
            return {}
        (mel, lengths) = _mel(batch)
        labels = batch["labels"]
        samples = self.generate(labels, lengths, decoding.ode_steps, decoding.guidance)
        if not decoding.references:
            with no_autocast():
                return {"samples": self._vocode_and_judge(samples, batch["samples"])}
        guesses = self.generate(torch.full_like(labels, self.null_label), lengths, decoding.ode_steps, 0)
        with no_autocast():
            return {
                "samples": self._vocode_and_judge(samples, batch["samples"]),
                "floor": Transcripts(self._vocode_and_judge(mel, batch["samples"]).tokens),
                "chance": Transcripts(self._vocode_and_judge(guesses, batch["samples"]).tokens),
                "real": Transcripts(self._judge(batch["sound"], batch["samples"])),
            }

    def _vocode_and_judge(self, mels: Tensor, samples: Tensor) -> Transcripts:
        clips = [mel[: count // HOP + 1] for mel, count in zip(mels, samples.tolist(), strict=True)]
        sounds = [
            griffin_lim(clip.nan_to_num(), count, _FLOOR) for clip, count in zip(clips, samples.tolist(), strict=True)
        ]
        heard = self._judge(nn.utils.rnn.pad_sequence(sounds, batch_first=True), samples)
        # A non-finite sample says nothing, so all its words count as deleted.
        return Transcripts(
            [tokens if clip.isfinite().all() else [] for tokens, clip in zip(heard, clips, strict=True)], sounds
        )

    def _judge(self, sound: Tensor, samples: Tensor) -> list[list[int]]:
        assert self.task.judge
        judge = self.task.judge.to(sound.device)
        return judge.transcribe({"sound": sound, "samples": samples}, Decoding(beam=1))["greedy"].tokens
