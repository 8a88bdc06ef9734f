"""What every source lists, and the constants of the prepared format."""

import hashlib
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

import numpy as np

FORMAT = 1
SAMPLE_RATE = 16_000
FRAME_RATE = 25
SAMPLES_PER_FRAME = SAMPLE_RATE // FRAME_RATE
MOUTH_SIZE = 96
SPLITS = ("train", "validation", "test")
MAX_CLIP_SECONDS = 120
MAX_CLIPS = 2_000_000
# Held-out names come first, as Kaldi's `train_dev` is a validation set.
_SPLIT_NAMES = {
    "test": {"test", "testing", "eval", "evaluation"},
    "validation": {"dev", "val", "valid", "validation", "development"},
    "train": {"train", "training", "trainval", "pretrain"},
}


class UnusableError(Exception):
    """One clip cannot be used. It is left out, and listed with this reason."""


@dataclass
class Signals:
    """This is a decoded clip. sound: float, mono, 16 kHz. mouths: (frames, 96, 96) grey bytes at 25 Hz."""

    sound: np.ndarray
    mouths: np.ndarray | None = None
    fixed_box: bool = False


@dataclass(frozen=True)
class Utterance:
    """This is a prepared clip. sound: int16 at 16 kHz. mouths: (samples // 640 + 1, 96, 96) grey bytes, or None."""

    id: str
    speaker: str
    subset: str
    text: str
    sound: np.ndarray
    mouths: np.ndarray | None


class Media(Protocol):
    """This is where a clip's signals come from. It is sent to a worker process, so it holds addresses and no data."""

    @property
    def file(self) -> str: ...

    def load(self) -> Signals: ...


class Split(Protocol):
    """This gives one prepared split's utterances, by position."""

    ids: list[str]
    texts: list[str]
    subsets: list[str]
    samples: np.ndarray

    def __len__(self) -> int: ...

    def sound(self, index: int) -> np.ndarray: ...

    def mouths(self, index: int) -> np.ndarray: ...


@dataclass(frozen=True, slots=True)
class Clip:
    """This is an utterance as its source lists it, before it is decoded."""

    id: str
    text: str
    split: str
    media: Media
    speaker: str = ""
    subset: str = ""  # the corpus's own name for the part, such as test-other


@dataclass
class Listing:
    """These are the clips that a source has, and those that it had to leave out."""

    clips: list[Clip] = field(default_factory=list)
    skipped: list[dict[str, str]] = field(default_factory=list)
    synthetic: bool = False
    containers: list[Path] = field(default_factory=list)  # files that hold many clips' sound

    def skip(self, file: object, reason: str, split: str) -> None:
        self.skipped.append({"file": str(file), "reason": reason, "split": split})


def stable_hash(name: str) -> int:
    return int.from_bytes(hashlib.sha256(name.encode(errors="backslashreplace")).digest()[:8])


def first_by_hash(ids: Sequence[str], indices: Iterable[int], limit: int | None) -> list[int]:
    """Returns a fixed sample, which a larger `limit` extends."""
    return sorted(indices, key=lambda index: stable_hash(ids[index]))[:limit]


def split_by_hash(name: str) -> str:
    """Gives a tenth each for test and validation. It depends on the name alone, so adding clips moves none."""
    return {0: "test", 1: "validation"}.get(stable_hash(name) % 10, "train")


def split_named(name: str) -> str | None:
    """Returns the split that a name such as `dev-clean`, `train_960` or `Test` stands for."""
    # Kaldi's `tr_no_dev` and `train_nodev` are what is left for training.
    words = set(re.findall("[a-z]+", re.sub(r"(?<![a-z])(no|without)[_.-]?(dev|val(id)?|test)", "train", name.lower())))
    return next((split for split, names in _SPLIT_NAMES.items() if words & names), None)
