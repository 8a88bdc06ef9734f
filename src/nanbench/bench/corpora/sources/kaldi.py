"""Kaldi and ESPnet data folders. A command in wav.scp is never run."""

import re
from pathlib import Path

from nanbench.bench.corpora.clip import Clip, Listing, split_by_hash, split_named
from nanbench.bench.corpora.containers import WHOLE, Span
from nanbench.bench.corpora.media import Files, locate, parse_seconds, span_between
from nanbench.errors import InputError
from nanbench.files import read_keyed

# As the stock LibriSpeech recipe writes it. The path may hold nothing that a shell would act on.
_PLAIN_FLAC = re.compile(r"""flac(?:\s+-[cds]+)+\s+(?:([^\s|;&<>`$()'"]+)|"([^"`$]+)"|'([^']+)')\s*\|""")


def list_clips(source: Path) -> Listing:
    source = source.parent if source.is_file() else source
    folders = (
        [source] if (source / "wav.scp").is_file() else sorted(path.parent for path in source.glob("[!.]*/wav.scp"))
    )
    listing = Listing()
    for folder in folders:
        _list_folder(folder, listing)
    return listing


def _list_folder(folder: Path, listing: Listing) -> None:
    recordings = {key: _sound_path(key, value, folder) for key, value in read_keyed(folder / "wav.scp").items()}
    texts = read_keyed(folder / "text")
    speakers = read_keyed(folder / "utt2spk") if (folder / "utt2spk").is_file() else {}
    if (folder / "segments").is_file():
        segments = {key: _segment(key, value, folder) for key, value in read_keyed(folder / "segments").items()}
    else:
        segments = {key: (key, WHOLE, None) for key in recordings}
    named = split_named(folder.name)
    for name in sorted(texts.keys() | segments.keys()):
        recording, span, channel = segments.get(name, (None, WHOLE, None))
        split = named or split_by_hash(name)
        if recording not in recordings:
            listing.skip(f"{folder / 'text'}: {name}", "no audio for this transcript", split)
        elif name not in texts:
            listing.skip(recordings[recording], f"no transcript for {name}", split)
        else:
            media = Files(recordings[recording], span=span, channel=channel)
            listing.clips.append(Clip(name, texts[name], split, media, speakers.get(name, ""), folder.name))


def _sound_path(key: str, value: str, folder: Path) -> Path:
    plain = _PLAIN_FLAC.fullmatch(value)
    if plain:
        value = next(filter(None, plain.groups()))
    elif value.endswith("|") or re.search(r":\d+$", value) or not value:
        what = "a command, which nanbench never runs" if value.endswith("|") else "not a sound file's path"
        raise InputError(
            f'{folder / "wav.scp"}: the entry "{key} {value}" is {what}. List plain files, '
            "or for LibriSpeech use `nanbench prepare librispeech`."
        )
    # A relative path starts from the recipe's folder, which holds data/ or dump/raw/.
    return locate(
        value.strip('"'), [folder.parent.parent, folder.parent.parent.parent, folder, folder.parent, Path.cwd()]
    )


def _segment(key: str, value: str, folder: Path) -> tuple[str, Span, int | None]:
    where = f'{folder / "segments"}, "{key}"'
    fields = value.split()
    if len(fields) not in (3, 4):
        raise InputError(f"{where}: expected a recording, a start and an end.")
    start, end = (parse_seconds(field, where) for field in fields[1:3])
    channel = {"A": "0", "B": "1"}.get(fields[3].upper(), fields[3]) if fields[3:] else None
    if channel and not channel.isdecimal():
        raise InputError(f'{where}: "{channel}" is not a channel. They count from 0.')
    span = span_between(start, None if end == -1 else end, where)
    return fields[0], span, int(channel) if channel else None
