"""A label for each frame: k-means codes for masked prediction, or force-aligned units for speech generation."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

import numpy as np
import torch
import torchaudio.functional as audio
from torch import Tensor

from nanbench.bench.config.schema import Labels
from nanbench.bench.corpora.clip import SAMPLE_RATE
from nanbench.bench.data.batching import Examples
from nanbench.bench.data.loading import on_device
from nanbench.bench.data.pieces import Pieces
from nanbench.bench.models.features import HOP, log_mel
from nanbench.bench.models.system import System
from nanbench.errors import InputError

_FITTING_SECONDS = 2000
_WORD_END_FRAMES = 12  # a word's last unit lasts at most this long; the rest is silence
_PLACES = 3  # first, inner or last in its word


@dataclass(frozen=True)
class FrameLabels:
    """These are the labels of every utterance, and how many samples each label covers."""

    by_split: dict[str, list[np.ndarray]]
    kinds: int
    hop: int  # in samples


def mfcc(sound: Tensor) -> Tensor:
    """Turns (1, samples) to (frames at 50 Hz, 39): 13 cepstra with their first and second differences."""
    cepstra = (log_mel(sound, 23) @ audio.create_dct(13, 23, "ortho"))[0].T
    deltas = audio.compute_deltas(cepstra)
    return torch.cat([cepstra, deltas, audio.compute_deltas(deltas)]).T[::2]


@torch.no_grad()
def cluster_codes(
    examples: dict[str, Examples], settings: Labels, teacher: System | None, pieces: Pieces
) -> FrameLabels:
    """The clusters are fitted on standardised frames of training clips alone."""
    from sklearn.cluster import MiniBatchKMeans
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    def features(split: Examples, index: int) -> np.ndarray:
        batch = split.collate([[split.whole(index)]])
        if teacher is None:
            return mfcc(batch["sound"]).numpy()
        return (
            teacher.layer_output(on_device(batch, next(teacher.parameters()).device), settings.layer)[0].cpu().numpy()
        )

    def codes_of(split: Examples, indices: Sequence[int]) -> list[np.ndarray]:
        return [model.predict(features(split, index)) for index in indices]

    train = examples["train"]
    every = int(train.split.samples.sum()) // SAMPLE_RATE // _FITTING_SECONDS + 1
    frames = np.concatenate([features(train, index) for index in range(0, len(train.split), every)])
    if len(frames) < settings.clusters:
        raise InputError(f'The corpus has {len(frames)} frames, too few for {settings.clusters} "labels.clusters".')
    model = make_pipeline(StandardScaler(), MiniBatchKMeans(settings.clusters, batch_size=4096, random_state=0)).fit(
        frames
    )
    codes = {name: pieces.labels(name, len(split.split), partial(codes_of, split)) for name, split in examples.items()}
    return FrameLabels(codes, settings.clusters, 2 * HOP)


@torch.no_grad()
def aligned_units(examples: dict[str, Examples], judge: System, pieces: Pieces) -> FrameLabels:
    """Labels the frames at 100 Hz.

    Label 0 is silence. A clip that cannot be aligned gets no labels, and is left out of every use.
    """
    tokeniser = examples["train"].tokeniser

    def aligned(split: Examples, wanted: Sequence[int]) -> list[np.ndarray]:
        labels = {}
        for indices, batch in split.in_order(wanted, 60):
            heard = (part.cpu() for part in judge.ctc_log_probs(on_device(batch, next(judge.parameters()).device)))
            for index, log_probs, length in zip(indices, *heard, strict=True):
                text = split.split.texts[index]
                words = [tokeniser.encode(word) for word in text.split()]
                frames = int(split.split.samples[index]) // HOP + 1
                labels[index] = align(log_probs[:length], tokeniser.encode(text), words, frames)
        return [labels[index] for index in wanted]

    by_split = {
        name: pieces.labels(name, len(split.split), partial(aligned, split)) for name, split in examples.items()
    }
    return FrameLabels(by_split, 1 + _PLACES * tokeniser.size, HOP)


def align(log_probs: Tensor, tokens: list[int], words: list[list[int]], frames: int) -> np.ndarray:
    """Stretches each CTC spike to the next. `words` are the same tokens by word, without the spaces between."""
    if not tokens or len(tokens) + sum(left == right for left, right in pairwise(tokens)) > len(log_probs):
        return np.zeros(0, np.int16)
    path, scores = audio.forced_align(log_probs[None].contiguous(), torch.tensor([tokens]))
    spikes = iter(audio.merge_tokens(path[0], scores[0]))
    stride = round(frames / len(log_probs))
    labels = np.zeros(frames, np.int16)
    for word in words:
        for position, token in enumerate(word):
            start = stride * next(spike.start for spike in spikes if spike.token == token)
            place = 2 if position == len(word) - 1 else min(position, 1)
            labels[start:] = 1 + _PLACES * token + place
            if place == 2:
                labels[start + _WORD_END_FRAMES :] = 0
    return labels
