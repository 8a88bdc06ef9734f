"""GRID: face videos whose file names spell their sentences."""

import re
from pathlib import Path

from nanbench.bench.corpora.clip import Clip, Listing, split_by_hash
from nanbench.bench.corpora.media import Files, find_files

_DIGITS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")
GRAMMAR = (
    {"b": "bin", "l": "lay", "p": "place", "s": "set"},
    {"b": "blue", "g": "green", "r": "red", "w": "white"},
    {"a": "at", "b": "by", "i": "in", "w": "with"},
    {letter: letter for letter in "abcdefghijklmnopqrstuvxyz"},
    dict(zip("z123456789", _DIGITS, strict=True)),
    {"a": "again", "n": "now", "p": "please", "s": "soon"},
)


def sentence(name: str) -> str | None:
    if len(name) != len(GRAMMAR) or any(code not in slot for code, slot in zip(name, GRAMMAR, strict=True)):
        return None
    return " ".join(slot[code] for code, slot in zip(name, GRAMMAR, strict=True))


def list_clips(source: Path) -> Listing:
    listing = Listing()
    for video in find_files(source, ".mpg", ".mpeg", ".mp4"):
        name = video.stem.lower()
        split = split_by_hash(name)
        text = sentence(name)
        if text is None:
            listing.skip(video, "no transcript: the name is not a GRID sentence such as bbaf2n", split)
            continue
        folders = [part.lower() for part in (source.name, *video.relative_to(source).parent.parts)]
        speaker = next((part for part in reversed(folders) if re.fullmatch(r"s\d+", part)), video.parent.name)
        listing.clips.append(Clip(f"{speaker}/{name}", text, split, Files(video, video), speaker))
    return listing
