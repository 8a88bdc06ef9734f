"""Sound files to samples at the prepared rate."""

import io
import os
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import av
import numpy as np
import soundfile
import soxr

from nanbench.bench.corpora.clip import SAMPLE_RATE, UnusableError
from nanbench.bench.corpora.containers import (
    WHOLE,
    Span,
    open_container,
    opened,
    require_content,
    require_short,
    with_reasons,
)
from nanbench.bench.corpora.truncation import header_claims_more, is_cut_short

SLACK_SECONDS = 0.25
_PLAIN_SOUND = ("WAV", "WAVEX", "FLAC", "NIST", "AIFF", "RF64", "W64")
_RATES = (1_000, 768_000)
_CANCELLED = 0.01  # of the channels' power, left in their mean

Cutter = Callable[[Span], tuple[np.ndarray, int]]  # to samples by channel, and their rate


def read_sound(source: Path | bytes, span: Span = WHOLE, channel: int | None = None) -> np.ndarray:
    """Returns mono float32 at 16 kHz."""
    with recording(source) as cut:
        return to_mono(*cut(span), channel)


def to_mono(samples: np.ndarray, rate: int, channel: int | None) -> np.ndarray:
    if not _RATES[0] <= rate <= _RATES[1]:
        raise UnusableError(f"a sample rate of {rate:,} Hz, outside the limits of {_RATES[0]:,} to {_RATES[1]:,}")
    if not np.isfinite(samples).all():
        raise UnusableError("non-finite samples")
    if channel is not None and samples.shape[1] > 1:  # a recording with one channel has been split already
        if channel >= samples.shape[1]:
            raise UnusableError(f"no channel {channel}: it has {samples.shape[1]}, counted from 0")
        samples = samples[:, channel : channel + 1]
    mono = samples.mean(axis=1, dtype=np.float32)
    if samples.shape[1] > 1 and len(mono):
        powers = samples.var(axis=0, dtype=np.float64)
        if mono.var(dtype=np.float64) < _CANCELLED * powers.mean():  # they are in opposite phase
            mono = np.ascontiguousarray(samples[:, powers.argmax()])
    if rate == SAMPLE_RATE or not len(mono):
        return mono
    return soxr.resample(mono, rate, SAMPLE_RATE)


@contextmanager
def recording(source: Path | bytes) -> Iterator[Cutter]:
    """Ask for segments in the order of their starts, and the file is decoded once."""
    require_content(source)
    with opened(source) as raw, _by_libsndfile(source) as file:
        claims_more = file is not None and header_claims_more(file)
        frames = None if file is None else file.frames
        if claims_more or is_cut_short(raw, frames):
            raise UnusableError("truncated file")
        if file is not None and _is_plain(file):
            yield partial(_cut_plain, file) if file.seekable() else _Stream(_blocks(file), file.samplerate, 0).cut
            return
    with open_container(source) as container:
        if not container.streams.audio:
            raise UnusableError("no sound track")
        stream = container.streams.audio[0]
        if stream.codec_context is None:
            raise UnusableError("its sound codec is not one that FFmpeg decodes")
        declared = float(stream.duration * stream.time_base) if stream.duration else 0.0
        yield _Stream(_decoded(container, stream), stream.codec_context.sample_rate or SAMPLE_RATE, declared).cut


def can_seek(path: Path) -> bool:
    """Says whether the file can be entered at an exact sample."""
    with _by_libsndfile(path) as file:
        return file is not None and _is_plain(file) and file.seekable()


def _bounds(span: Span, rate: int, length: int) -> tuple[int, int]:
    first = round(span[0] * rate)
    last = length if span[1] is None else round(span[1] * rate)
    if last > length + SLACK_SECONDS * rate or first > length:
        raise UnusableError(f"the segment runs past the recording's end at {length / rate:.2f} s")
    require_short((last - first) / rate)
    return first, min(last, length)


def _by_libsndfile(source: Path | bytes) -> AbstractContextManager[soundfile.SoundFile | None]:
    try:
        return soundfile.SoundFile(io.BytesIO(source) if isinstance(source, bytes) else os.fsencode(source))
    except (soundfile.LibsndfileError, TypeError):  # it takes a name in .raw for samples without a header
        return nullcontext()


def _is_plain(file: soundfile.SoundFile) -> bool:
    return file.format in _PLAIN_SOUND and file.frames < 2**62  # a FLAC written to a pipe has no length


def _cut_plain(file: soundfile.SoundFile, span: Span) -> tuple[np.ndarray, int]:
    first, last = _bounds(span, file.samplerate, file.frames)
    try:
        file.seek(first)
        samples = file.read(last - first, dtype="float32", always_2d=True)
    except soundfile.LibsndfileError:
        raise UnusableError("corrupt or truncated file") from None
    if len(samples) < last - first:
        raise UnusableError("truncated file")
    return samples, file.samplerate


def _blocks(file: soundfile.SoundFile) -> Iterator[np.ndarray]:
    while len(block := file.read(2**14, dtype="float32", always_2d=True)):
        yield block


def _decoded(container: Any, stream: Any) -> Iterator[np.ndarray]:
    to_float = av.AudioResampler(format="fltp")
    with with_reasons():
        for frame in container.decode(stream):
            try:
                converted = to_float.resample(frame)
            except ValueError:
                raise UnusableError("its sample rate or channels change part-way") from None
            yield from (part.to_ndarray().T for part in converted)


class _Stream:
    """This is sound that can only be decoded from its start. It holds no more than the latest segment."""

    def __init__(self, chunks: Iterator[np.ndarray], rate: int, declared_seconds: float) -> None:
        self._chunks = chunks
        self._rate = rate
        self._declared = declared_seconds
        self._held = deque[np.ndarray]()
        self._dropped = self._length = 0
        self._failure: UnusableError | None = None

    def cut(self, span: Span) -> tuple[np.ndarray, int]:
        (start, end) = span
        rate = self._rate
        require_short((end or self._declared) - start)
        self._drop_before(start)
        while (end is None or self._length < end * rate) and self._advance():
            self._drop_before(start)
            require_short(min(self._length / rate, end or np.inf) - start)
        if self._length / rate < min(0.95 * self._declared, end or np.inf) - SLACK_SECONDS:
            raise UnusableError("truncated file")
        first, last = _bounds(span, rate, self._length)
        if not self._held:
            raise UnusableError("corrupt or empty: no samples")
        return np.concatenate(self._held)[first - self._dropped : last - self._dropped], rate

    def _advance(self) -> bool:
        if self._failure:
            raise self._failure
        try:
            chunk = next(self._chunks, None)
        except UnusableError as error:
            self._failure = error
            raise
        if chunk is not None:
            self._held.append(chunk)
            self._length += len(chunk)
        return chunk is not None

    def _drop_before(self, seconds: float) -> None:
        while self._held and self._dropped + len(self._held[0]) <= seconds * self._rate:
            self._dropped += len(self._held.popleft())
