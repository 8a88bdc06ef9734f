"""LRS2 and LRS3. As distributed they are read here; the two prepared layouts have their own modules."""

import re
from collections.abc import Iterator
from pathlib import Path

from nanbench.bench.corpora.clip import FRAME_RATE, Clip, Listing
from nanbench.bench.corpora.containers import WHOLE, Span
from nanbench.bench.corpora.media import Files, find_files, parse_seconds
from nanbench.bench.corpora.sources import auto_avsr, av_hubert
from nanbench.errors import InputError
from nanbench.files import read_lines

_LONGEST_PIECE, _MARGIN = 16, 0.2  # seconds
_SPLIT_OF_FOLDER = {"pretrain": "train", "trainval": "train", "test": "test"}
_LRS2_LISTS = {
    "pretrain": ("pretrain", "train"),
    "train": ("main", "train"),
    "val": ("main", "validation"),
    "test": ("main", "test"),
}

Word = tuple[str, float, float]


def list_clips(source: Path) -> Listing:
    for prepared in (auto_avsr, av_hubert):
        lists = prepared.find_lists(source)
        if lists:
            return prepared.list_clips(lists)

    found: dict[Path, dict[str, Path]] = {}  # by the path without its ending
    for path in find_files(source, ".mp4", ".txt"):
        if path.parent.parent.name.lower() in ("main", *_SPLIT_OF_FOLDER):
            found.setdefault(path.with_suffix(""), {})[path.suffix.lower()] = path
    if found and not any(".mp4" in files for files in found.values()):
        raise InputError(f"{source}: has transcripts but no .mp4. This is LRS3's annotation set, which has no video.")

    listing = Listing()
    lrs2_roots = {stem.parents[2] for stem in found if stem.parents[1].name.lower() == "main"}
    listed = {root / name: split for root in sorted(lrs2_roots) for name, split in _lrs2_lists(root)}
    for stem in sorted(found.keys() | listed.keys()):
        files = found.get(stem, {})
        top = stem.parents[1].name.lower()
        split = listed.get(stem) or _SPLIT_OF_FOLDER.get(top)
        if split is None:
            listing.skip(next(iter(files.values())), "in none of train.txt, val.txt and test.txt", "train")
        elif ".mp4" not in files:
            listing.skip(f"{stem}.mp4", "no audio for this transcript" if files else "listed, but not there", split)
        elif ".txt" not in files:
            listing.skip(files[".mp4"], "no transcript", split)
        else:
            name = f"{top}/{stem.parent.name}/{stem.name}"
            subset = "lrs2" if stem.parents[2] in lrs2_roots else "lrs3"
            try:
                pieces = list(_pieces(*_read_transcript(files[".txt"])))
            except InputError as error:
                listing.skip(files[".txt"], f"no transcript{str(error).removeprefix(str(files['.txt']))}", split)
                continue
            for number, (text, span) in enumerate(pieces):
                media = Files(files[".mp4"], files[".mp4"], "centred", span)
                piece = name if span == WHOLE else f"{name}_{number:02}"
                listing.clips.append(Clip(piece, text, split, media, stem.parent.name, subset))
    return listing


def _lrs2_lists(root: Path) -> Iterator[tuple[str, str]]:
    """Gives each listed clip's path under `root`, and its split. A line's second field is a tag, not a transcript."""
    files = {path.stem.lower(): path for folder in (root.parent, root) for path in folder.glob("*.[tT][xX][tT]")}
    if not files.keys() & {"train", "val", "test"}:
        raise InputError(f"{root}: LRS2 needs its lists train.txt, val.txt and test.txt, in this folder or beside it.")
    seen: dict[str, str] = {}
    for name, (top, split) in _LRS2_LISTS.items():
        for number, line in read_lines(files[name]) if name in files else ():
            clip = f"{top}/{line.split()[0].replace('\\', '/').removesuffix('.mp4')}"
            if clip.count("/") != 2:
                raise InputError(f"{files[name]}, line {number}: expected a clip such as 6100000000000000042/00007.")
            if seen.setdefault(clip, name) != name:
                raise InputError(f"{files[name]}, line {number}: {clip} is in {seen[clip]}.txt too.")
            yield clip, split


def _read_transcript(path: Path) -> tuple[str, list[Word]]:
    text = None
    words = []
    in_table = False
    for number, line in read_lines(path):
        fields = line.split()
        if text is None and (match := re.fullmatch(r"(?i)text\s*:(.*)", line)):
            text = match[1]
        elif [field.upper() for field in fields[:3]] == ["WORD", "START", "END"]:
            in_table = True
        elif fields[0].upper() == "FRAME" and "X" in line.upper().split():
            in_table = False
        elif in_table:
            where = f"{path}, line {number}"
            if len(fields) < 3:
                raise InputError(f"{where}: expected a word, its start and its end")
            words.append((fields[0], parse_seconds(fields[1], where), parse_seconds(fields[2], where)))
    if text is None:
        raise InputError(f'{path}: no line starts with "Text:"')
    return text, words


def _pieces(text: str, words: list[Word]) -> Iterator[tuple[str, Span]]:
    """Cuts a long clip into runs of words, on whole video frames and never past the middle of a pause."""
    if not words or words[-1][2] <= _LONGEST_PIECE:
        yield text, WHOLE
        return

    def span(first: int, last: int) -> tuple[float, float]:
        start = words[first][1]
        end = words[last][2]
        start = max(start - _MARGIN, (words[first - 1][2] + start) / 2 if first else 0)
        end = min(end + _MARGIN, (end + words[last + 1][1]) / 2 if last + 1 < len(words) else end)
        return round(start * FRAME_RATE) / FRAME_RATE, round(end * FRAME_RATE) / FRAME_RATE

    first = 0
    for last in range(len(words)):
        if last + 1 == len(words) or span(first, last + 1)[1] - span(first, last)[0] > _LONGEST_PIECE:
            yield " ".join(word for word, _, _ in words[first : last + 1]), span(first, last)
            first = last + 1
