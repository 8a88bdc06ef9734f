"""What of a corpus is prepared: all of its clips or the listed ones, with their video or without."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from nanbench.bench.corpora.catalogue import list_corpus
from nanbench.errors import InputError
from nanbench.files import read_keyed

if TYPE_CHECKING:
    from nanbench.bench.corpora.clip import Clip, Listing


@dataclass(frozen=True)
class Selection:
    """This names the clips that `nanbench prepare` reads."""

    kind: str
    source: str | None = None
    clips: Path | None = None  # a list of ids, each with its split
    video: bool = True

    @property
    def arguments(self) -> list[str]:
        """These tell `nanbench prepare` the same."""
        words = [self.kind]
        if self.source:
            words.append(self.source)
        if self.clips:
            words += ["--clips", str(self.clips)]
        if not self.video:
            words.append("--no-video")
        return words

    def listing(self) -> "Listing":
        listing = list_corpus(self.kind, self.source)
        if self.clips:
            listing = replace(listing, clips=_listed(listing, self.clips), skipped=[])
        if not self.video:
            listing = replace(listing, clips=list(map(_without_video, listing.clips)))
        return listing


def _listed(listing: "Listing", path: Path) -> list["Clip"]:
    from nanbench.bench.corpora.clip import split_named

    found = {clip.id: clip for clip in listing.clips}
    wanted = read_keyed(path)
    if not wanted:
        raise InputError(f"{path}: lists no clip. Each line needs an id and its split.")
    clips = []
    for name, split_name in wanted.items():
        split = split_named(split_name)
        if split is None:
            raise InputError(f'{path}: "{name}" needs a split after it, with a space: train, validation or test.')
        if name not in found:
            missing = len(wanted.keys() - found.keys())
            raise InputError(f'{path}: the corpus lacks {missing} of these {len(wanted)} clips, such as "{name}".')
        clips.append(replace(found[name], split=split))
    return clips


def _without_video(clip: "Clip") -> "Clip":
    from nanbench.bench.corpora.media import Files

    if isinstance(clip.media, Files):
        return replace(clip, media=replace(clip.media, video=None))
    return clip
