"""One worker's job: decode and check some clips, and write them as a shard with a receipt."""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nanbench.bench.corpora.arrow import shard_writer
from nanbench.bench.corpora.checks import nan_hazards, to_utterance
from nanbench.bench.corpora.clip import Clip, UnusableError
from nanbench.bench.corpora.store import FORMAT
from nanbench.files import read_json, write_json


@dataclass(frozen=True)
class Shard:
    path: Path
    clips: list[Clip]

    @classmethod
    def of(cls, folder: Path, clips: list[Clip]) -> "Shard":
        """Named by its clips and their files' sizes and dates, so a rerun keeps only what is still right."""
        digest = hashlib.sha256(f"{FORMAT}{clips}".encode())
        for clip in clips:
            for path in filter(None, (Path(clip.media.file), getattr(clip.media, "video", None))):
                if path.is_file():
                    digest.update(f"{path.stat().st_size} {path.stat().st_mtime_ns}".encode())
        return cls(folder / clips[0].split / f"shard-{digest.hexdigest()[:16]}.arrow", clips)

    @property
    def receipt(self) -> Path:
        return self.path.with_suffix(".json")

    def is_done(self) -> bool:
        if not (self.receipt.is_file() and self.path.is_file()):
            return False
        return bool(read_json(self.receipt)["bytes"] == self.path.stat().st_size)

    def build(self) -> None:
        receipt: dict[str, Any] = dict.fromkeys(("utterances", "samples", "videos", "fixed_boxes", "digest"), 0)
        receipt |= {"skipped": [], "flagged": []}
        with shard_writer(self.path) as write:
            for clip in self.clips:
                try:
                    signals = clip.media.load()
                    utterance = to_utterance(clip, signals)
                except UnusableError as error:
                    receipt["skipped"].append({"file": clip.media.file, "reason": str(error), "split": clip.split})
                    continue
                write(utterance)
                digest = hashlib.sha256(f"{clip.split} {utterance.id} {utterance.text}".encode())
                digest.update(utterance.sound.tobytes())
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
        write_json(self.receipt, receipt | {"bytes": self.path.stat().st_size})
