"""From a listed clip to a prepared utterance: convert what has one right answer, refuse or flag the rest."""

from itertools import pairwise

import numpy as np

from nanbench.bench.corpora.clip import (
    FRAME_RATE,
    SAMPLE_RATE,
    SAMPLES_PER_FRAME,
    Clip,
    Signals,
    UnusableError,
    Utterance,
)
from nanbench.bench.corpora.text import normalise

MIN_CLIP_SECONDS = 0.1
MAX_LENGTH_GAP_SECONDS = 0.3


def to_utterance(clip: Clip, signals: Signals) -> Utterance:
    seconds = len(signals.sound) / SAMPLE_RATE
    if seconds < MIN_CLIP_SECONDS:
        raise UnusableError(f"only {seconds:.3f} s of sound, under the limit of {MIN_CLIP_SECONDS} s")
    mouths = signals.mouths
    if mouths is not None:
        if abs(len(mouths) / FRAME_RATE - seconds) > MAX_LENGTH_GAP_SECONDS:
            raise UnusableError(f"{seconds:.2f} s of sound but {len(mouths) / FRAME_RATE:.2f} s of video")
        mouths = mouths[np.minimum(np.arange(len(signals.sound) // SAMPLES_PER_FRAME + 1), len(mouths) - 1)]
    return Utterance(clip.id, clip.speaker, clip.subset, normalise(clip.text), _to_16_bits(signals.sound), mouths)


def _to_16_bits(sound: np.ndarray) -> np.ndarray:
    peak = float(np.abs(sound).max())
    # Resampling overshoots a little, and that is clipped. A float file on another scale is turned down instead.
    gain = 32768 / peak if peak > 1.5 else 32768
    return np.clip(np.rint(sound * gain), -32768, 32767).astype(np.int16)


def nan_hazards(utterance: Utterance) -> list[str]:
    """What is kept, but is known to turn some models NaN."""
    hazards = []
    if utterance.sound.min() == utterance.sound.max():
        hazards.append("digital silence")
    if not utterance.text:
        hazards.append("empty transcript")
    # CTC needs a blank between equal neighbours. No built-in recipe reads characters at under 25 Hz.
    needed = len(utterance.text) + sum(left == right for left, right in pairwise(utterance.text))
    frames = len(utterance.sound) // SAMPLES_PER_FRAME + 1
    if needed > frames:
        hazards.append(f"more labels than CTC has frames: {needed} for {frames}, with characters at 25 Hz")
    return hazards
