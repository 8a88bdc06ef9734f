"""From a listing to a prepared folder: in parallel, a clip at a time, and on from where a kill left it."""

from collections import Counter
from dataclasses import replace
from itertools import batched
from pathlib import Path
from typing import Any

from nanbench.bench.corpora import arrow, store
from nanbench.bench.corpora.changes import source_content, source_state
from nanbench.bench.corpora.clip import FORMAT, MAX_CLIPS, SAMPLE_RATE, SPLITS, Clip, Listing, stable_hash
from nanbench.bench.corpora.contact_sheet import write_contact_sheet
from nanbench.bench.corpora.shards import Shard
from nanbench.bench.corpora.text import normalise
from nanbench.bench.corpora.workers import build_shards
from nanbench.errors import InputError
from nanbench.files import read_json, write_json

_MAX_HELD_OUT = 1000


def prepare(name: str, listing: Listing, out: Path, *, jobs: int, max_lost: float) -> dict[str, Any]:
    """Writes the corpus and, last of all, its summary.json. `max_lost` is in percent."""
    if len(listing.clips) > MAX_CLIPS:
        raise InputError(f"{name}: {len(listing.clips):,} clips, over the limit of {MAX_CLIPS:,}.")
    clips, carved = _carve_missing_splits(_without_repeats(listing.clips))
    size = max(16, len(clips) // 1000)
    shards = [
        Shard.of(out, list(some))
        for split in SPLITS
        for some in batched((clip for clip in clips if clip.split == split), size)
    ]
    source = {"source": source_state(listing), "content": source_content(listing)}
    build_shards(name, shards, out, jobs)
    receipts = {shard.path: read_json(shard.receipt) for shard in shards}
    summary = _summarise(name, listing, receipts)
    summary |= {"held_out_from_train": carved, **source}
    _require_enough(summary, max_lost, out)

    (out / "summary.json").unlink(missing_ok=True)
    filled = [path for path, receipt in receipts.items() if receipt["utterances"]]
    by_split = {split: [path.name for path in filled if path.parent.name == split] for split in SPLITS}
    index = {split: names for split, names in by_split.items() if names}
    arrow.write_index(out, index, summary["fingerprint"])
    for split in SPLITS:
        for path in (out / split).glob("shard-*"):
            if path.with_suffix(".arrow") not in receipts:
                path.unlink()
    (out / "skipped.json").unlink(missing_ok=True)
    write_json(out / "summary.json", summary)
    if summary["video"]:
        write_contact_sheet(store.Corpus(out), out / "contact-sheet.png")
    return summary


def _without_repeats(clips: list[Clip]) -> list[Clip]:
    """Returns them in order of id.

    A clip listed twice counts once; two that share an id and nothing else are an error.
    """
    by_id: dict[str, Clip] = {}
    for clip in clips:
        first = by_id.setdefault(clip.id, clip)
        if first is not clip and (first.media, first.split, normalise(first.text)) != (
            clip.media,
            clip.split,
            normalise(clip.text),
        ):
            raise InputError(
                f'The id "{clip.id}" stands for two different clips: {first.media.file} ({first.split}, '
                f'"{first.text}") and {clip.media.file} ({clip.split}, "{clip.text}"). Rename or remove one.'
            )
    return [by_id[name] for name in sorted(by_id)]


def _carve_missing_splits(clips: list[Clip]) -> tuple[list[Clip], list[str]]:
    """A split that the corpus lacks gets a twentieth of the training clips, chosen by a hash of their ids."""
    training = sorted((clip.id for clip in clips if clip.split == "train"), key=stable_hash)
    share = min(_MAX_HELD_OUT, max(1, len(training) // 20))
    present = {clip.split for clip in clips}
    can_spare = len(training) > 2
    missing = [split for split in SPLITS[1:] if can_spare and split not in present]
    moved = {name: split for split, names in zip(missing, batched(training, share), strict=False) for name in names}
    return [replace(clip, split=moved[clip.id]) if clip.id in moved else clip for clip in clips], missing


def _summarise(name: str, listing: Listing, receipts: dict[Path, dict[str, Any]]) -> dict[str, Any]:
    def total(key: str, split: str | None = None) -> int:
        return sum(receipt[key] for path, receipt in receipts.items() if split in (None, path.parent.name))

    # A shard of an earlier release has no digest of its sound alone.
    knows_sound = all("sound_digest" in receipt for receipt in receipts.values())
    skipped = listing.skipped + [entry for receipt in receipts.values() for entry in receipt["skipped"]]
    return {
        "format": FORMAT,
        "corpus": name,
        "synthetic": listing.synthetic,
        "fingerprint": f"{total('digest') % 2**64:016x}",
        "sound": f"{total('sound_digest') % 2**64:016x}" if knows_sound else None,
        "utterances": total("utterances"),
        "seconds": total("samples") / SAMPLE_RATE,
        "video": 0 < total("videos") == total("utterances"),
        "fixed_boxes": total("fixed_boxes"),
        "splits": {
            split: {
                "utterances": total("utterances", split),
                "seconds": total("samples", split) / SAMPLE_RATE,
                "lost": sum(entry["split"] == split for entry in skipped),
            }
            for split in SPLITS
        },
        "skipped": skipped,
        "flagged": [entry for receipt in receipts.values() for entry in receipt["flagged"]],
    }


def _require_enough(summary: dict[str, Any], max_lost: float, out: Path) -> None:
    skipped = summary["skipped"]
    kept = summary["utterances"]
    if kept and 100 * len(skipped) <= max_lost * (kept + len(skipped)):
        return
    write_json(out / "skipped.json", {"skipped": skipped})
    reason, count = Counter(entry["reason"] for entry in skipped).most_common(1)[0]
    example = next(entry["file"] for entry in skipped if entry["reason"] == reason)
    verdict = (
        f"{len(skipped)} of {kept + len(skipped)} clips cannot be used, over the {max_lost:g}% that --max-lost allows"
        if kept
        else f"none of the {len(skipped)} clips can be used"
    )
    raise InputError(
        f"{summary['corpus']}: {verdict}. The commonest reason ({count}): {example}: {reason}. "
        f"All are listed in {out / 'skipped.json'}."
    )
