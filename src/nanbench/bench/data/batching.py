"""Which utterances go together, and their tensors. A batch is a pure function of the seed and its number."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from nanbench.bench.config.schema import Batches
from nanbench.bench.corpora.clip import SAMPLE_RATE, SAMPLES_PER_FRAME, Split
from nanbench.bench.data.babble import add_babble
from nanbench.bench.data.units import Tokeniser
from nanbench.bench.models.system import Batch
from nanbench.bench.seeds import random_for, seed_of
from nanbench.errors import InputError, require_known

_LENGTH_JITTER = 0.05  # so that a clip meets other neighbours in each epoch
_LOUD = 0.01  # of the loudest frame's power
_MARGIN_FRAMES = (2, 8)
_STATISTICS_CLIPS = 500


class Piece(NamedTuple):
    """This is a stretch of one utterance, in samples."""

    utterance: int
    start: int  # in samples
    stop: int


def pack(order: Sequence[int], samples: np.ndarray, seconds: float) -> list[list[int]]:
    """Cuts `order` into batches of at most `seconds`, padding included. A longer clip goes alone."""
    batches: list[list[int]] = []
    longest = 0
    for index in order:
        longest = max(longest, samples[index])
        if not batches or longest * (len(batches[-1]) + 1) > seconds * SAMPLE_RATE:
            batches.append([])
            longest = samples[index]
        batches[-1].append(index)
    return batches


def _padded(arrays: Sequence[np.ndarray], dtype: type) -> torch.Tensor:
    padded: np.ndarray = np.zeros((len(arrays), max(1, *map(len, arrays)), *arrays[0].shape[1:]), dtype)
    for row, array in zip(padded, arrays, strict=True):
        row[: len(array)] = array
    return torch.from_numpy(padded)


@dataclass(frozen=True)
class Examples:
    """This is a split, with all that turns its utterances into a system's tensors."""

    split: Split
    tokeniser: Tokeniser
    talkers: Split
    video: bool = False
    labels: Sequence[np.ndarray] | None = None  # empty for an utterance that could not be labelled
    label_hop: int = 1  # in samples

    def usable(self) -> list[int]:
        return [index for index in range(len(self.split)) if self.labels is None or len(self.labels[index])]

    def whole(self, index: int) -> Piece:
        return Piece(index, 0, int(self.split.samples[index]))

    def collate(self, rows: Sequence[Sequence[Piece]], noises: Sequence[tuple[float, int] | None] = ()) -> Batch:
        """Each row's pieces become one utterance. A noise is its level in decibels and its seed."""
        sounds = [np.concatenate([self.split.sound(at)[start:stop] for at, start, stop in row]) for row in rows]
        sounds = [sound.astype(np.float32) / 32768 for sound in sounds]
        for number, noise in enumerate(noises):
            if noise:
                sounds[number] = add_babble(sounds[number], self.talkers, noise[0], np.random.RandomState(noise[1]))
        texts = [" ".join(filter(None, (self.split.texts[piece.utterance] for piece in row))) for row in rows]
        tokens = [np.array(self.tokeniser.encode(text)) for text in texts]
        batch = {
            "sound": _padded(sounds, np.float32),
            "samples": torch.tensor([len(sound) for sound in sounds]),
            "tokens": _padded(tokens, np.int64),
            "token_counts": torch.tensor([len(row) for row in tokens]),
        }
        if self.video:
            batch["mouths"] = _padded([_frames(row, self.split.mouths, SAMPLES_PER_FRAME) for row in rows], np.uint8)
        if self.labels is not None:
            batch["labels"] = _padded([_frames(row, self.labels.__getitem__, self.label_hop) for row in rows], np.int64)
        return batch

    def in_order(
        self, indices: Sequence[int], seconds: float, babble: float | None = None
    ) -> Iterator[tuple[list[int], Batch]]:
        """Gives batches for evaluation. The noise depends on the utterance alone, so every run hears the same."""
        for some in pack(sorted(indices, key=self.split.samples.__getitem__), self.split.samples, seconds):
            noises = [] if babble is None else [(babble, seed_of(self.split.ids[index])) for index in some]
            yield some, self.collate([[self.whole(index)] for index in some], noises)

    def middles(self, indices: Sequence[int], seconds: float, crop: float | None) -> Iterator[Batch]:
        """Gives batches for evaluation, of the middle `crop` seconds of each clip."""
        lengths = np.minimum(self.split.samples, int(crop * SAMPLE_RATE)) if crop else self.split.samples
        starts = (self.split.samples - lengths) // (2 * SAMPLES_PER_FRAME) * SAMPLES_PER_FRAME
        for some in pack(sorted(indices, key=lengths.__getitem__), lengths, seconds):
            yield self.collate([[Piece(index, starts[index], starts[index] + lengths[index])] for index in some])

    def for_statistics(self) -> Iterator[Batch]:
        """Clips spread over the split, for a model that standardises its input."""
        usable = self.usable()
        return (batch for _, batch in self.in_order(usable[:: len(usable) // _STATISTICS_CLIPS + 1], 60))


def _frames(row: Sequence[Piece], frames_of: Callable[[int], np.ndarray], hop: int) -> np.ndarray:
    """Returns samples // hop + 1 frames: only the last piece brings the frame in which it ends."""
    ends = [piece.stop // hop for piece in row]
    ends[-1] += 1
    return np.concatenate([frames_of(at)[start // hop : end] for (at, start, _), end in zip(row, ends, strict=True)])


def _speech(split: Split, index: int, random: np.random.RandomState) -> Piece:
    """Returns the stretch from the first loud video frame to the last, with a random margin."""
    sound = split.sound(index)
    frames = sound[: len(sound) // SAMPLES_PER_FRAME * SAMPLES_PER_FRAME].reshape(-1, SAMPLES_PER_FRAME)
    power = frames.astype(np.float32).var(axis=1)
    loud = np.flatnonzero(power >= _LOUD * power.max())
    before, after = random.randint(*_MARGIN_FRAMES, size=2)
    first = max(0, loud[0] - before)
    last = min(len(frames), loud[-1] + 1 + after)
    return Piece(index, first * SAMPLES_PER_FRAME, last * SAMPLES_PER_FRAME)


class TrainingBatches:
    """This makes any training batch from its number alone."""

    def __init__(self, examples: Examples, settings: Batches, seed: int) -> None:
        self._examples = examples
        self._settings = settings
        self._seed = seed
        samples = examples.split.samples
        longest = (settings.longest_clip or np.inf) * SAMPLE_RATE
        usable = examples.usable()
        subsets = examples.split.subsets
        if settings.subset:
            require_known("part of the training split", settings.subset, set(subsets), '"batches.subset"')
            usable = [index for index in usable if subsets[index] == settings.subset]
        self._indices = np.array([index for index in usable if samples[index] <= longest])
        if not len(self._indices):
            raise InputError('No training clip is left: none could be labelled, or all pass "batches.longest_clip".')
        self._samples = np.minimum(samples, int(settings.crop * SAMPLE_RATE)) if settings.crop else samples
        self._epoch = -1
        self._first = 0
        self._plan: list[list[int]] = []

    def indices(self, number: int) -> list[int]:
        if number < self._first:
            self._epoch = -1
            self._first = 0
            self._plan = []
        while number >= self._first + len(self._plan):
            self._epoch, self._first = self._epoch + 1, self._first + len(self._plan)
            self._plan = self._plan_epoch(random_for(self._seed, "epoch", self._epoch))
        return self._plan[number - self._first]

    def _plan_epoch(self, random: np.random.RandomState) -> list[list[int]]:
        order = random.permutation(self._indices)
        if self._settings.order != "shuffled":
            lengths = self._examples.split.samples[order] * random.uniform(1, 1 + _LENGTH_JITTER, len(order))
            order = order[np.argsort(-lengths, kind="stable")]
        plan = pack(order.tolist(), self._samples, self._settings.seconds)
        if self._settings.order == "longest_first":
            return plan
        return [plan[at] for at in random.permutation(len(plan))]

    def is_joined(self, progress: float) -> bool:
        """This is all that a batch takes from the run's progress."""
        return progress < self._settings.joined

    def batch(self, number: int, progress: float) -> Batch:
        indices = self.indices(number)
        settings = self._settings
        random = random_for(self._seed, "batch", number)
        if settings.crop:
            length = self._samples[indices].min()
            # Whole video frames, so that labels and lips stay in step with the sound.
            slack = (self._examples.split.samples[indices] - length) // SAMPLES_PER_FRAME
            starts = random.randint(slack + 1) * SAMPLES_PER_FRAME
            rows = [[Piece(index, start, start + length)] for index, start in zip(indices, starts, strict=True)]
        elif self.is_joined(progress):
            # Given lone GRID sentences, CTC learns to recite the grammar at the clip's two ends, and takes
            # thousands of updates to begin to listen. In a run of sentences the ends tell it little.
            pieces = [_speech(self._examples.split, index, random) for index in indices]
            count = math.ceil(len(pieces) / settings.joined_clips)
            rows = [pieces[first::count] for first in range(count)]
        else:
            rows = [[self._examples.whole(index)] for index in indices]
        noises = [
            (random.uniform(*settings.babble_db), random.randint(2**31)) if random.rand() < settings.babble else None
            for _ in rows
        ]
        return self._examples.collate(rows, noises)
