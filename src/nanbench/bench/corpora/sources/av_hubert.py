"""LRS as prepared for AV-HuBERT: for each split a .tsv of paths, and a .wrd whose lines match it by position."""

from pathlib import Path

from nanbench.bench.corpora.clip import Clip, Listing, split_named
from nanbench.bench.corpora.media import Files, locate
from nanbench.errors import InputError
from nanbench.files import read_lines, split_lines


def find_lists(source: Path) -> list[Path]:
    """Looks in one folder only, since 433h_data repeats 30h_data."""
    if source.is_file():
        return [source] if source.suffix.lower() == ".tsv" else []
    for folder in (source, source / "433h_data", *sorted(source.glob("*_data"))):
        lists = [path for path in folder.glob("*") if path.name.lower() in ("train.tsv", "valid.tsv", "test.tsv")]
        if lists:
            return sorted(lists)
    return []


def list_clips(lists: list[Path]) -> Listing:
    listing = Listing()
    for path in lists:
        root, rows = _read_rows(path)
        split = split_named(path.stem) or "train"
        corpus = path.parent.parent
        for (name, video, sound), text in zip(rows, _read_words(path, len(rows)), strict=True):
            media = Files(
                _moved(sound, root, corpus / "audio" / f"{name}.wav"),
                _moved(video, root, corpus / "video" / f"{name}.mp4"),
                "mouth",
            )
            listing.clips.append(Clip(name, text, split, media, Path(name).parent.name))
    return listing


def _moved(listed: str, root: Path, beside: Path) -> Path:
    """The listed paths are absolute, and go stale when the corpus moves."""
    path = locate(listed, [root])
    return beside if beside.is_file() and not path.is_file() else path


def _read_rows(path: Path) -> tuple[Path, list[list[str]]]:
    root = path.parent
    rows = []
    for position, (number, line) in enumerate(read_lines(path)):
        fields = [field.strip().strip('"') for field in (line.split("\t") if "\t" in line else line.split())]
        if len(fields) >= 5 and fields[-1].replace(".", "").isdigit():
            rows.append(fields[:3])
        elif position == 0:
            root /= line.strip('"')
        else:
            raise InputError(
                f"{path}, line {number}: expected an id, a video, a sound and their two lengths, with tabs between."
            )
    return root, rows


def _read_words(tsv: Path, count: int) -> list[str]:
    """A blank line is an empty transcript. Only those past the last row are mere blank lines."""
    path = next(
        (other for other in tsv.parent.glob("*") if other.name.lower() == f"{tsv.stem.lower()}.wrd"),
        tsv.with_suffix(".wrd"),
    )
    lines = split_lines(path)
    if not lines[-1]:
        lines.pop()
    while len(lines) > count and not lines[-1].strip():
        lines.pop()
    if len(lines) != count:
        raise InputError(
            f"{path}: {len(lines)} lines for the {count} clips of {tsv.name}. They match by position, "
            "and a blank line is an empty transcript."
        )
    return lines
