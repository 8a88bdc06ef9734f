"""Digests by which a prepared corpus knows whether its source has changed. Moving the source changes neither."""

import functools
import hashlib
import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from nanbench.bench.corpora.clip import Listing
from nanbench.bench.corpora.shards import file_states, files_of

Files = Iterable[Path | str | None]


def _digest(listing: Listing, about: Callable[[Files], object]) -> str:
    digest = hashlib.sha256(ascii([len(listing.skipped), about(listing.containers)]).encode())
    for clip in listing.clips:
        place = [getattr(clip.media, name, None) for name in ("span", "channel")]
        digest.update(ascii([clip.id, clip.text, clip.split, place, about(files_of(clip))]).encode())
    return digest.hexdigest()[:16]


def source_state(listing: Listing) -> str:
    """Returns a digest of what is listed, and of its files' sizes and dates.

    It is quick, but a mere touch changes it.
    """
    return _digest(listing, file_states)


def source_content(listing: Listing) -> str:
    """Returns a digest of what is listed, and of its files' bytes."""

    @functools.cache
    def content(path: Path | str) -> str:
        with suppress(OSError), open(path, "rb") as file:  # noqa: PTH123
            return hashlib.file_digest(file, "sha256").hexdigest()
        return "unreadable"

    in_order = replace(listing, clips=sorted(listing.clips, key=lambda clip: clip.id))
    return _digest(in_order, lambda paths: [content(path) for path in paths if path and os.path.isfile(path)])  # noqa: PTH113
