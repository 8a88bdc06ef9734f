"""LRS as prepared for Auto-AVSR: CSV lists of mouth videos, whose words lie in a tree of their own."""

import re
from pathlib import Path, PurePosixPath

from nanbench.bench.corpora.clip import Clip, Listing, split_named
from nanbench.bench.corpora.media import Files
from nanbench.errors import InputError
from nanbench.files import read_lines, read_text


def find_lists(source: Path) -> list[Path]:
    files = [source] if source.is_file() else [*source.glob("*"), *source.glob("labels/*"), *source.glob("*/labels/*")]
    return sorted(path for path in files if re.fullmatch(r"(?i)[^.].*_transcript_lengths_.*\.csv", path.name))


def list_clips(lists: list[Path]) -> Listing:
    listing = Listing()
    seen = set()
    for path in lists:
        root = path.parent.parent
        split = split_named(path.name) or "train"
        for number, line in read_lines(path):
            fields = [field.strip().strip('"') for field in re.split("[,;\t]", line)]
            if not any(fields):
                continue
            if len(fields) < 3 or "_video_" not in fields[1]:
                raise InputError(
                    f"{path}, line {number}: expected a corpus folder, a video's path, its frames and token ids."
                )
            tree, *rest = PurePosixPath(fields[1].replace("\\", "/")).parts
            video = root.joinpath(fields[0], tree, *rest)
            texts = root / fields[0] / tree.replace("_video_", "_text_")
            if (video, split) in seen:  # unmerged shards repeat the merged list
                continue
            seen.add((video, split))
            if not texts.is_dir():
                raise InputError(
                    f"{texts}: not found. The words are there: {path.name} holds only another model's token ids."
                )
            transcript = texts.joinpath(*rest).with_suffix(".txt")
            if not transcript.is_file():
                listing.skip(video, "no transcript", split)
                continue
            # Upstream strips only the braces of the noise marks {LG} and {NS}.
            text = " ".join(word for word in read_text(transcript).split() if word.upper() not in ("LG", "NS"))
            sound = video.with_suffix(".wav") if video.with_suffix(".wav").is_file() else video
            name = str(PurePosixPath(*rest).with_suffix(""))
            listing.clips.append(Clip(name, text, split, Files(sound, video, "mouth"), video.parent.name, fields[0]))
    return listing
