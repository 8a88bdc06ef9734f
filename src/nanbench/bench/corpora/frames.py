"""Video files to grey frames at the prepared rate."""

from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from nanbench.bench.corpora.clip import FRAME_RATE, UnusableError
from nanbench.bench.corpora.containers import WHOLE, Span, open_container, require_content, require_short

_MAX_VIDEO_BYTES = 8 * 2**30
_SEEK_MARGIN = 2  # seconds


def read_frames(path: Path, span: Span = WHOLE) -> list[np.ndarray]:
    """Returns grey frames at 25 Hz: for each tick, the frame on show at that time."""
    require_content(path)
    start, end = span
    frames: list[np.ndarray] = []
    with open_container(path) as container:
        if not container.streams.video:
            raise UnusableError("no video track")
        stream = container.streams.video[0]
        stream.codec_context.thread_count = 1
        period = 1 / float(stream.guessed_rate or FRAME_RATE)
        for time, frame in _timed_frames(container, stream, start, period):
            shown_until = min(time + period, end or np.inf) - start
            require_short(shown_until)
            missing = round(shown_until * FRAME_RATE) - len(frames)
            if missing > 0:
                if (len(frames) + missing) * frame.width * frame.height > _MAX_VIDEO_BYTES:
                    raise UnusableError(f"its frames take more than the limit of {_MAX_VIDEO_BYTES >> 30} GB")
                frames += [frame.to_ndarray(format="gray")] * missing
            if end is not None and time >= end:
                break
    if not frames:
        raise UnusableError("no video frames")
    return frames


def _timed_frames(container: Any, stream: Any, start: float, period: float) -> Iterator[tuple[float, Any]]:
    """Gives the frames from a key frame before `start`, each with its time since the first frame of all."""
    frames = container.decode(stream)
    first = next(frames, None)
    if first is None:
        return
    origin = first.time or 0
    # These have an index, so that a seek never lands late.
    if start > _SEEK_MARGIN and first.time is not None and container.format.name.startswith(("mov", "matroska")):
        container.seek(round((origin + start - _SEEK_MARGIN) / stream.time_base), stream=stream)
        frames = container.decode(stream)
    else:
        frames = chain([first], frames)
    for index, frame in enumerate(frames):
        yield index * period if frame.time is None else frame.time - origin, frame
