"""One worker's job: decode and check some clips, and write them as a shard with a receipt."""

import hashlib
import os
from collections.abc import Container, Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nanbench.bench.corpora.arrow import shard_writer
from nanbench.bench.corpora.checks import nan_hazards, to_utterance
from nanbench.bench.corpora.clip import FORMAT, Clip, Signals, UnusableError, Utterance
from nanbench.bench.corpora.segments import Cuttings
from nanbench.errors import InputError
from nanbench.files import read_json, write_json


def file_states(paths: Iterable[Path | str | None]) -> list[tuple[int, int]]:
    """Sizes and dates, of those that are there."""
    states = (os.stat(path) for path in paths if path and os.path.isfile(path))  # noqa: PTH113, PTH116 (these take any name)
    return [(state.st_size, state.st_mtime_ns) for state in states]


def files_of(clip: Clip) -> tuple[str, Path | None]:
    return clip.media.file, getattr(clip.media, "video", None)


def _checked(clip: Clip, cuttings: Cuttings) -> tuple[Utterance, Signals]:
    try:
        f"{clip.id} {clip.text} {clip.speaker} {clip.subset}".encode()
    except UnicodeError:
        raise UnusableError("its name or its text is not valid Unicode") from None
    try:
        signals = cuttings.load(clip.media)
        return to_utterance(clip, signals), signals
    except UnusableError:
        raise
    except Exception as error:  # decoders raise many kinds, and one file must not end the rest
        raise UnusableError(f"cannot be read ({type(error).__name__}: {error})") from None


@dataclass(frozen=True)
class Shard:
    """These are the clips of one shard, and the place where they are written."""

    path: Path
    clips: list[Clip]

    @classmethod
    def of(cls, folder: Path, clips: list[Clip]) -> "Shard":
        """It is named by its clips and their files' sizes and dates, so a rerun keeps only what is still right."""
        digest = hashlib.sha256(ascii([FORMAT, clips, [file_states(files_of(clip)) for clip in clips]]).encode())
        return cls(folder / clips[0].split / f"shard-{digest.hexdigest()[:16]}.arrow", clips)

    @property
    def receipt(self) -> Path:
        return self.path.with_suffix(".json")

    def _checksum(self) -> str:
        with self.path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    def is_done(self) -> bool:
        try:
            return bool(read_json(self.receipt).get("checksum") == self._checksum())
        except (InputError, OSError):
            return False

    def marker(self, cuttings: Cuttings) -> Path:
        """Names the clip in hand, and so outlives a worker that the clip kills."""
        return cuttings.folder / f"{self.path.stem}.busy"

    def build(self, cuttings: Cuttings, deadly: Container[str] = ()) -> None:
        receipt: dict[str, Any] = dict.fromkeys(("utterances", "samples", "videos", "fixed_boxes", "digest"), 0)
        receipt |= {"sound_digest": 0, "skipped": [], "flagged": []}
        with shard_writer(self.path) as write:
            for place, clip in enumerate(self.clips):
                self.marker(cuttings).write_text(str(place))
                try:
                    if clip.id in deadly:
                        raise UnusableError("its decoder crashed or ran out of memory, even with no other at work")
                    utterance, signals = _checked(clip, cuttings)
                except UnusableError as error:
                    receipt["skipped"].append(
                        {"id": clip.id, "file": clip.media.file, "reason": str(error), "split": clip.split}
                    )
                    continue
                write(utterance)
                digest = hashlib.sha256(f"{clip.split} {utterance.id} {utterance.text}".encode())
                digest.update(utterance.sound.tobytes())
                receipt["sound_digest"] += int.from_bytes(digest.digest()[:8])
                if utterance.mouths is not None:
                    digest.update(utterance.mouths.tobytes())
                    receipt["videos"] += 1
                # A sum, so that the fingerprint does not depend on where the shards are cut.
                receipt["digest"] += int.from_bytes(digest.digest()[:8])
                receipt["utterances"] += 1
                receipt["samples"] += len(utterance.sound)
                receipt["fixed_boxes"] += signals.fixed_box
                receipt["flagged"] += [
                    {"id": clip.id, "file": clip.media.file, "reason": hazard} for hazard in nan_hazards(utterance)
                ]
        write_json(self.receipt, receipt | {"checksum": self._checksum()})
        self.marker(cuttings).unlink()


def try_clip(clip: Clip, cuttings: Cuttings) -> None:
    with suppress(UnusableError):
        _checked(clip, cuttings)
