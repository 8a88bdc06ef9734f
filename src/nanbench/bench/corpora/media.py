"""A clip that lies in sound and video files."""

import math
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np

from nanbench.bench.corpora import mouth
from nanbench.bench.corpora.clip import Signals, UnusableError
from nanbench.bench.corpora.containers import WHOLE, Span
from nanbench.bench.corpora.decoding import read_sound
from nanbench.bench.corpora.frames import read_frames
from nanbench.errors import InputError

# What a video shows: a face somewhere, a face in the middle, or the mouth alone.
Framing = Literal["face", "centred", "mouth"]


@dataclass(frozen=True, slots=True)
class Files:
    """This is where a clip's sound and video lie, and which part of them it takes."""

    sound: Path
    video: Path | None = None
    framing: Framing = "face"
    span: Span = WHOLE
    channel: int | None = None

    @property
    def file(self) -> str:
        return str(self.sound)

    def load(self) -> Signals:
        return self.with_video(read_sound(self.sound, self.span, self.channel))

    def with_video(self, sound: np.ndarray) -> Signals:
        if self.video is None:
            return Signals(sound)
        try:
            frames = read_frames(self.video, self.span)
        except UnusableError as error:
            raise UnusableError(str(error) if self.video == self.sound else f"{self.video}: {error}") from None
        if self.framing == "mouth":
            return Signals(sound, mouth.resize(frames))
        boxes = mouth.track_mouth(frames)
        if boxes is not None:
            return Signals(sound, mouth.crop(frames, boxes))
        if self.framing == "centred":
            return Signals(sound, mouth.crop(frames, mouth.centred_boxes(frames)), fixed_box=True)
        raise UnusableError("no face found")


def locate(name: str, folders: Iterable[Path]) -> Path:
    """Returns a listed path, under the first of these folders that has it. If none has, under the first."""
    candidates = [folder / os.path.expanduser(name.replace("\\", "/")) for folder in folders]  # noqa: PTH111
    return Path(os.path.normpath(next(filter(os.path.isfile, candidates), candidates[0])))


def parse_seconds(text: str, where: str) -> float:
    try:
        parts = text.replace(",", ".").split(":", 2)  # 75.5, or 1:15.5, or 00:01:15,500
        seconds = sum(float(part) * 60**place for place, part in enumerate(reversed(parts)))
    except ValueError:
        seconds = math.nan
    if not math.isfinite(seconds):
        raise InputError(f'{where}: "{text}" is not a time in seconds.')
    return seconds


def span_between(start: float, end: float | None, where: str) -> Span:
    if start < 0 or (end is not None and end <= start):
        raise InputError(f"{where}: a segment cannot run from {start:g} s to {end} s.")
    return start, end


def find_files(root: Path, *endings: str) -> Iterator[Path]:
    """Files under `root` with one of these endings in any case, in order, without strays such as `._x.flac`."""
    visited = set()
    for folder, subfolders, names in os.walk(root, followlinks=True):
        real = os.path.realpath(folder)
        if real in visited:
            subfolders.clear()
            continue
        visited.add(real)
        subfolders[:] = sorted(name for name in subfolders if not name.startswith((".", "__MACOSX")))
        for name in sorted(names):
            if name.lower().endswith(endings) and not name.startswith("."):
                yield Path(folder, name)
