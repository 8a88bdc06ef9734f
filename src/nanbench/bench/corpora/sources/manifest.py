"""A CSV, TSV or JSON Lines file with a row for each utterance."""

import re
from pathlib import Path, PurePosixPath

from nanbench.bench.corpora.clip import Clip, Listing, split_named
from nanbench.bench.corpora.containers import WHOLE
from nanbench.bench.corpora.media import Files, locate
from nanbench.bench.corpora.sources.columns import EXPECTED, meanings, row_span, row_split
from nanbench.bench.corpora.tables import Table
from nanbench.files import split_lines

_ENDINGS = (".csv", ".tsv", ".jsonl", ".ndjson", ".json")


def list_clips(source: Path) -> Listing:
    paths = [source]
    if source.is_dir():
        tables = [path for path in sorted(source.glob("[!.]*")) if path.suffix.lower() in _ENDINGS]
        paths = [path for path in tables if split_named(path.stem)] or tables
    listing = Listing()
    for path in paths:
        table = Table(path, split_lines(path), meanings, ("sound", "text"), EXPECTED, _is_sound_file)
        folders = [path.parent, path.parent / "clips", Path.cwd()]
        of_file = split_named(path.stem)
        for where, columns, row in table.rows():
            sound = row["sound"]
            text = row["text"]
            video = row.get("video")
            span = row_span(row, columns, where)
            stem = str(PurePosixPath((sound or "").replace("\\", "/"))).rpartition(".")[0] or sound
            name = row.get("id") or f"{stem}{'' if span == WHOLE else f'@{span[0]:g}'}"
            split = row_split(row.get("split"), of_file, name, where)
            if not sound:
                listing.skip(where, "no audio for this transcript", split)
            elif text is None:
                listing.skip(locate(sound, folders), f"no transcript in {where}", split)
            else:
                media = Files(locate(sound, folders), locate(video, folders) if video else None, span=span)
                listing.clips.append(
                    Clip(name, text, split, media, row.get("speaker") or "", path.stem if of_file else "")
                )
    return listing


def _is_sound_file(cell: str) -> bool:
    return bool(re.search(r"\w\.[a-z][a-z\d]{1,3}$", cell, re.IGNORECASE))
