"""Sound and video files to arrays at the prepared rates."""

import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import av
import numpy as np
import soundfile
import soxr

from nanbench.bench.corpora.clip import FRAME_RATE, MAX_CLIP_SECONDS, SAMPLE_RATE, UnusableError

Span = tuple[float, float | None]
WHOLE: Span = (0.0, None)
_SLACK_SECONDS = 0.25
_PLAIN_SOUND = ("WAV", "WAVEX", "FLAC", "NIST", "AIFF", "RF64", "W64")


def read_sound(source: Path | bytes, span: Span = WHOLE) -> np.ndarray:
    """Mono float32 at 16 kHz."""
    _require_content(source)
    samples, rate = _read_plain(source, span) or _read_container(source, span)
    if not np.isfinite(samples).all():
        raise UnusableError("non-finite samples")
    mono = samples.mean(axis=1, dtype=np.float32)
    return mono if rate == SAMPLE_RATE or not len(mono) else soxr.resample(mono, rate, SAMPLE_RATE)


def read_frames(path: Path, span: Span = WHOLE) -> list[np.ndarray]:
    """Grey frames at 25 Hz: for each tick, the frame on show at that time."""
    _require_content(path)
    start, end = span
    frames: list[np.ndarray] = []
    with _container(path) as container:
        if not container.streams.video:
            raise UnusableError("no video track")
        stream = container.streams.video[0]
        stream.codec_context.thread_count = 1
        period = 1 / float(stream.guessed_rate or FRAME_RATE)
        origin = None
        for index, frame in enumerate(container.decode(stream)):
            time = index * period if frame.time is None else frame.time
            origin = time if origin is None else origin
            shown_until = min(time - origin + period, end or np.inf) - start
            _require_short(shown_until)
            if (missing := round(shown_until * FRAME_RATE) - len(frames)) > 0:
                frames += [frame.to_ndarray(format="gray")] * missing
            if end is not None and time - origin >= end:
                break
    if not frames:
        raise UnusableError("no video frames")
    return frames


def _require_content(source: Path | bytes) -> None:
    if isinstance(source, Path) and not source.is_file():
        raise UnusableError("file not found")
    if not (source.stat().st_size if isinstance(source, Path) else len(source)):
        raise UnusableError("empty file")


def _require_short(seconds: float) -> None:
    if seconds > MAX_CLIP_SECONDS:
        raise UnusableError(f"longer than the limit of {MAX_CLIP_SECONDS} s; cut it into segments")


def _bounds(span: Span, rate: int, length: int) -> tuple[int, int]:
    first, last = round(span[0] * rate), length if span[1] is None else round(span[1] * rate)
    if last > length + _SLACK_SECONDS * rate or first > length:
        raise UnusableError(f"the segment runs past the recording's end at {length / rate:.2f} s")
    _require_short((last - first) / rate)
    return first, min(last, length)


def _read_plain(source: Path | bytes, span: Span) -> tuple[np.ndarray, int] | None:
    """Lossless files, which libsndfile seeks in exactly. None for any other."""
    try:
        file = soundfile.SoundFile(io.BytesIO(source) if isinstance(source, bytes) else source)
    except soundfile.LibsndfileError:
        return None
    with file:
        if file.format not in _PLAIN_SOUND or file.frames >= 2**62:  # a FLAC written to a pipe has no length
            return None
        # libsndfile reads a cut WAV without complaint. A header written to a pipe claims 2 GB or more.
        sizes = re.search(r"data\s*: (\d+) \(should be (\d+)\)", file.extra_info)
        if sizes and int(sizes[2]) < int(sizes[1]) < 0x7FFF0000:
            raise UnusableError("truncated file")
        first, last = _bounds(span, file.samplerate, file.frames)
        try:
            file.seek(first)
            samples = file.read(last - first, dtype="float32", always_2d=True)
        except soundfile.LibsndfileError:
            raise UnusableError("corrupt or truncated file") from None
        if len(samples) < last - first:
            raise UnusableError("truncated file")
        return samples, file.samplerate


def _read_container(source: Path | bytes, span: Span) -> tuple[np.ndarray, int]:
    with _container(source) as container:
        if not container.streams.audio:
            raise UnusableError("no sound track")
        stream = container.streams.audio[0]
        rate = stream.codec_context.sample_rate or SAMPLE_RATE
        declared = float(stream.duration * stream.time_base) if stream.duration else 0.0
        _require_short((span[1] or declared) - span[0])
        to_float = av.AudioResampler(format="fltp")
        chunks, dropped, length = [], 0, 0
        for frame in container.decode(stream):
            for converted in to_float.resample(frame):
                length += converted.samples
                if length <= span[0] * rate:
                    dropped = length
                else:
                    chunks.append(converted.to_ndarray().T)
            if span[1] is not None and length >= span[1] * rate:
                break
            _require_short(length / rate - span[0])
    if span[1] is None and length / rate < 0.95 * declared - _SLACK_SECONDS:
        raise UnusableError("truncated file")
    first, last = _bounds(span, rate, length)
    if not chunks:
        raise UnusableError("corrupt or empty: no samples")
    return np.concatenate(chunks)[first - dropped : last - dropped], rate


@contextmanager
def _container(source: Path | bytes) -> Iterator[Any]:
    """FFmpeg gets an open file and may open nothing else, so neither a name nor a playlist can point it elsewhere."""
    try:
        with (
            io.BytesIO(source) if isinstance(source, bytes) else source.open("rb") as file,
            av.open(file, options={"protocol_whitelist": "none"}) as container,
        ):
            yield container
    except av.FFmpegError as error:
        raise UnusableError(f"corrupt or truncated file ({error.strerror})") from None
    except OSError as error:
        raise UnusableError(f"cannot be read ({error.strerror})") from None
