"""Opening a sound or video file, with the reason if it cannot be used."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import av

from nanbench.bench.corpora.clip import MAX_CLIP_SECONDS, UnusableError

Span = tuple[float, float | None]
WHOLE: Span = (0.0, None)


def require_content(source: Path | bytes) -> None:
    if isinstance(source, Path) and not source.is_file():
        raise UnusableError("a folder, pipe or device, and no file" if source.exists() else "file not found")
    if not (source.stat().st_size if isinstance(source, Path) else len(source)):
        raise UnusableError("empty file")


def require_short(seconds: float) -> None:
    if seconds > MAX_CLIP_SECONDS:
        raise UnusableError(f"longer than the limit of {MAX_CLIP_SECONDS} s; cut it into segments")


@contextmanager
def with_reasons() -> Iterator[None]:
    try:
        yield
    except av.FFmpegError as error:
        raise UnusableError(f"corrupt, truncated, or of an unknown format or codec ({error.strerror})") from None


def opened(source: Path | bytes) -> BinaryIO:
    try:
        if isinstance(source, bytes):
            return io.BytesIO(source)
        return source.open("rb")
    except OSError as error:
        raise UnusableError(f"cannot be read ({error.strerror})") from None


@contextmanager
def open_container(source: Path | bytes) -> Iterator[Any]:
    """FFmpeg gets an open file and may open nothing else, so neither a name nor a playlist can point it elsewhere."""
    options = {"protocol_whitelist": "none"}
    with (
        opened(source) as file,
        with_reasons(),
        av.open(file, options=options) as container,
    ):
        yield container
