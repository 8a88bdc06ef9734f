"""Segments of recordings that cannot be sought in, such as MP3, cut in one pass before the shards are built."""

import hashlib
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from nanbench.bench.corpora.clip import Clip, Media, Signals, UnusableError
from nanbench.bench.corpora.containers import WHOLE
from nanbench.bench.corpora.decoding import can_seek, recording, to_mono
from nanbench.bench.corpora.media import Files


def by_recording(clips: Iterable[Clip]) -> list[list[Files]]:
    groups = defaultdict[Path, list[Files]](list)
    for clip in clips:
        if isinstance(clip.media, Files) and clip.media.span != WHOLE:
            groups[clip.media.sound].append(clip.media)
    return [sorted(group, key=lambda media: media.span[0]) for group in groups.values() if len(group) > 1]


@dataclass(frozen=True)
class Cuttings:
    """This is a scratch folder with each segment's sound, or the reason why it has none."""

    folder: Path

    def _path(self, media: Media, ending: str) -> Path:
        return self.folder / f"{hashlib.sha256(ascii(media).encode()).hexdigest()[:32]}.{ending}"

    def cut(self, segments: list[Files]) -> None:
        # Whatever is not cut here is read by itself later, which gives the reason.
        with suppress(Exception):
            if not segments[0].sound.is_file() or can_seek(segments[0].sound):
                return
            with recording(segments[0].sound) as cut:
                for media in segments:
                    try:
                        sound = to_mono(*cut(media.span), media.channel)
                    except UnusableError as error:
                        self._path(media, "txt").write_text(str(error))
                        continue
                    partial = self._path(media, "partial.npy")
                    np.save(partial, sound)
                    partial.replace(self._path(media, "npy"))

    def load(self, media: Media) -> Signals:
        if isinstance(media, Files) and media.span != WHOLE:
            path = self._path(media, "txt")
            if path.exists():
                raise UnusableError(path.read_text())
            path = self._path(media, "npy")
            if path.exists():
                sound = np.load(path)
                path.unlink()
                return media.with_video(sound)
        return media.load()
