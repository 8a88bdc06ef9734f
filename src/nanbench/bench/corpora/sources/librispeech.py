"""LibriSpeech: <part>/<speaker>/<chapter>/, with FLAC files and one list of transcripts."""

from collections import defaultdict
from pathlib import Path

from nanbench.bench.corpora.clip import Clip, Listing, split_named
from nanbench.bench.corpora.media import Files, find_files
from nanbench.files import read_keyed


def list_clips(source: Path) -> Listing:
    chapters = defaultdict(list)
    for path in find_files(source, ".flac", ".wav", ".trans.txt"):
        chapters[path.parent].append(path)
    listing = Listing()
    for chapter, paths in chapters.items():
        part = chapter.parent.parent.name.lower()
        split = split_named(part) or "train"
        lists = [path for path in paths if path.suffix.lower() == ".txt"]
        texts = {name: text for path in lists for name, text in read_keyed(path).items()}
        # Where a WAV copy lies beside the FLAC, the FLAC comes last and is kept.
        sounds = {path.stem: path for path in reversed(paths) if path not in lists}
        for name in sorted(texts.keys() | sounds.keys()):
            if name not in texts:
                listing.skip(sounds[name], "no transcript", split)
            elif name not in sounds:
                listing.skip(chapter / f"{name}.flac", "no audio for this transcript", split)
            else:
                listing.clips.append(Clip(name, texts[name], split, Files(sounds[name]), name.split("-")[0], part))
    return listing
