"""Babble noise: several training utterances at once."""

import numpy as np

from nanbench.bench.corpora.clip import Split

TALKERS = 8


def _power(sound: np.ndarray) -> float:
    return float(np.mean(np.square(sound), dtype=np.float64))


def add_babble(sound: np.ndarray, talkers: Split, decibels: float, random: np.random.RandomState) -> np.ndarray:
    """`decibels` is the ratio of the clip's power to the noise's, over the whole clip."""
    noise = np.zeros_like(sound)
    for index in random.randint(len(talkers), size=TALKERS):
        talk = talkers.sound(index)
        # A random start, or GRID's sentences would all pause at the same time.
        talk = np.resize(np.roll(talk, random.randint(len(talk))), len(sound)).astype(np.float32)
        noise += talk / (_power(talk) ** 0.5 or 1)
    return sound + noise * (_power(sound) / (_power(noise) or 1) / 10 ** (decibels / 10)) ** 0.5
