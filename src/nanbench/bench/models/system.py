"""What the training loop asks of a model."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from nanbench.bench.config.schema import Decoding
from nanbench.bench.config.settings import Settings

Batch = dict[str, Tensor]
"""Utterances, padded with zeros. Every value has the batch as its first axis.

sound (batch, samples) in [-1, 1] at 16 kHz, and `samples`, each one's length
tokens (batch, units), in which 0 is never a label, and `token_counts`
mouths (batch, samples // 640 + 1, 96, 96) bytes, for a system that needs video
labels (batch, frames), for a recipe with frame labels
"""


@dataclass(frozen=True)
class Loss:
    """The backward pass starts from `total`. The gradients are then divided by `count`, in fp32."""

    total: Tensor
    count: float = 1


class Step(NamedTuple):
    """This tells a model where its run is."""

    pretraining: bool
    progress: float  # through this stage, from 0 to 1
    accumulating: bool = False  # whether other batches take each phase before this one takes the next


class Transcripts(NamedTuple):
    """This is what one way of reading heard, with any sound that was generated for it."""

    tokens: list[list[int]]
    sounds: list[Tensor] | None = None  # what a generative system made, to be saved as WAV files


@dataclass(frozen=True)
class Task:
    """This is what the data decides about a model."""

    vocabulary: int  # units, with the blank at 0
    labels: int = 0  # kinds of frame label
    judge: "System | None" = None  # a trained recogniser, for a system that makes speech
    alphabet: str = ""  # the character of each unit after the blank, if the units are characters


class System(nn.Module):
    """This is a model with its objective.

    A subclass is built as `Model(config, task)`, where config is its `Config`.
    """

    Config: ClassVar[type[Settings]] = Settings
    needs_video: bool = False
    # The submodule that `measure_data` fills, if no setting affects it. It is then measured once, with the targets.
    measured_part: ClassVar[str | None] = None
    # The trivial baseline's name and held-out loss. None is the default: guessing units by their frequency.
    baseline: ClassVar[tuple[str, float] | None] = None

    def __init__(self, config: Any, task: Task) -> None:
        super().__init__()

    @property
    def dtype(self) -> torch.dtype:
        return next(self.parameters()).dtype

    def losses(self, batch: Batch, step: Step) -> Iterator[Loss]:
        """Yields a loss for each optimiser step on this batch. The step is taken before the next is asked for."""
        raise NotImplementedError

    def held_out_loss(self, batch: Batch) -> Loss:
        """Returns what is held against the baseline.

        For a recogniser, that is the transcripts' nats and their count.
        """
        raise NotImplementedError

    def held_out_pretraining(self, batch: Batch) -> tuple[Loss, float] | None:
        """Returns the same for pre-training, and the total of a guess that hears nothing.

        None leaves that stage unchecked.
        """
        return None

    def transcribe(self, batch: Batch, decoding: Decoding) -> dict[str, Transcripts]:
        """Hypotheses by each way of reading the model. The first gives the record's WER."""
        raise NotImplementedError

    def measure_data(self, batches: Iterable[Batch]) -> None:
        """It is called once before training, for a model that standardises its input."""

    def load_initial_weights(self) -> None:
        """It is called once before training, after `measure_data`, for a model that starts from a file."""

    def ctc_log_probs(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Returns (batch, frames, units) and each length, from a recogniser that can serve as a judge."""
        raise NotImplementedError

    def layer_output(self, batch: Batch, layer: int) -> Tensor:
        """Returns (batch, frames at 50 Hz, width), from an encoder that can teach labels."""
        raise NotImplementedError
