"""The embedded corpus: the first three to six words of GRID sentences, spoken by espeak-ng, with a drawn mouth."""

from dataclasses import dataclass

import cv2
import numpy as np
import soxr

from nanbench.bench.corpora.clip import (
    FRAME_RATE,
    MOUTH_SIZE,
    SAMPLE_RATE,
    SAMPLES_PER_FRAME,
    Clip,
    Listing,
    Signals,
    split_by_hash,
)
from nanbench.bench.corpora.espeak import speak
from nanbench.bench.corpora.sources.grid import GRAMMAR

CLIPS = 400
_VOICES = ("en-us", "en-us+m3", "en-us+f2", "en-us+f4")
# By a phone's first character in espeak's notation: the opening, the width and how much of the teeth shows.
_SHAPES = {
    "pbm": (0.0, 0.4, 0.0),
    "fv": (0.15, 0.6, 1.0),
    "TD": (0.3, 0.6, 0.6),
    "sz": (0.2, 0.9, 1.0),
    "SZ": (0.35, 0.3, 1.0),
    "tdnl": (0.3, 0.7, 0.3),
    "kgNhj": (0.45, 0.6, 0.0),
    "wuU": (0.25, 0.0, 0.0),
    "r3": (0.35, 0.25, 0.3),
    "oO0": (0.7, 0.15, 0.0),
    "aAV": (1.0, 0.7, 0.2),
    "eE@": (0.65, 0.8, 0.4),
    "iI": (0.4, 1.0, 0.7),
}
_AT_REST = (0.05, 0.55, 0.0)


@dataclass(frozen=True, slots=True)
class Spoken:
    """This is a sentence that is spoken and drawn only when it is loaded."""

    seed: int
    text: str
    voice: str

    @property
    def file(self) -> str:
        return f"synthetic clip {self.seed}"

    def load(self) -> Signals:
        random = np.random.RandomState(self.seed)
        # Alone, "a" would be read as the article.
        spelt = " ".join("A-" if word == "a" else word for word in self.text.split())
        samples, rate, phones = speak(spelt, self.voice, random.randint(150, 190), random.randint(35, 65))
        before, after = random.uniform(0.1, 0.25, 2)
        sound = np.pad(soxr.resample(samples, rate, SAMPLE_RATE), (int(before * SAMPLE_RATE), int(after * SAMPLE_RATE)))
        sound = random.uniform(0.4, 0.9) * sound + random.normal(0, 1e-3, len(sound))
        shapes = _shapes_over_time([(start + before, phone) for start, phone in phones], len(sound))
        centre = MOUTH_SIZE / 2 + random.uniform(-3, 3, 2)
        skin = random.randint(150, 200)
        mouths = np.stack([_draw(shape, centre, skin) for shape in shapes])
        return Signals(sound, (mouths + random.randint(-4, 5, mouths.shape)).astype(np.uint8))


def _shapes_over_time(phones: list[tuple[float, str]], samples: int) -> np.ndarray:
    """Returns (frames, 3): the mean shape during each frame, so that the lips glide from phone to phone."""
    frames = samples // SAMPLES_PER_FRAME + 1
    steps = 8
    by_character = {character: shape for characters, shape in _SHAPES.items() for character in characters}
    shapes = np.array([_AT_REST, *(by_character.get(phone[:1], _AT_REST) for _, phone in phones)])
    times = np.arange(frames * steps) / (FRAME_RATE * steps)
    current = np.searchsorted([start for start, _ in phones], times, side="right")
    return shapes[current].reshape(frames, steps, 3).mean(axis=1)


def _draw(shape: np.ndarray, centre: np.ndarray, skin: int) -> np.ndarray:
    opening, width, teeth = shape
    x, y = centre
    half_width = 16 + 14 * width
    half_height = 14 * opening
    image = np.full((MOUTH_SIZE, MOUTH_SIZE), skin, np.uint8)
    for middle, across, down, grey in (
        (y, half_width + 5, half_height + 7, skin - 60),
        (y, half_width, half_height, 20),
        (y - half_height * (1 - teeth), 0.7 * half_width, 0.7 * half_height * teeth, 235),
    ):
        cv2.ellipse(image, ((x, middle), (2 * across, 2 * down), 0), grey, cv2.FILLED, cv2.LINE_AA)
    return image


def list_clips(count: int = CLIPS) -> Listing:
    random = np.random.RandomState(0)
    listing = Listing(synthetic=True)
    for seed in range(count):
        words = [str(random.choice(list(slot.values()))) for slot in GRAMMAR]
        text = " ".join(words[: random.randint(3, len(words) + 1)])
        voice = _VOICES[seed % len(_VOICES)]
        # Splitting by the text keeps every test sentence out of training.
        listing.clips.append(Clip(f"synthetic-{seed:04}", text, split_by_hash(text), Spoken(seed, text, voice), voice))
    return listing
