"""Sound and video files for tests, and reading a prepared folder back."""

import os
from dataclasses import dataclass

import av
import numpy as np
import soundfile

from nanbench.bench.corpora.clip import SPLITS, Signals
from nanbench.bench.corpora.store import Corpus


def tone(seconds=1.0, rate=16000, hertz=300):
    return 0.4 * np.sin(2 * np.pi * hertz * np.arange(round(seconds * rate)) / rate)


def write_sound(path, samples=None, rate=16000, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(path, tone() if samples is None else samples, rate, **options)
    return path


def write_video(path, frames, sound=None, rate=25):
    """Lossless, so that what is read back can be compared exactly. `sound` is float at 16 kHz."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w") as container:
        video = container.add_stream("libx264", rate, {"qp": "0", "preset": "ultrafast"})
        codec = video.codec_context
        (codec.height, codec.width), codec.pix_fmt, codec.color_range = frames[0].shape, "gray", 2  # the full range
        if sound is not None:
            audio = container.add_stream("flac", 16000, layout="mono")
            samples = av.AudioFrame.from_ndarray(np.rint(sound * 32768).astype(np.int16)[None], "s16", "mono")
            samples.sample_rate, samples.pts = 16000, 0
            container.mux([*audio.encode(samples), *audio.encode()])
        for frame in frames:
            container.mux(video.encode(av.VideoFrame.from_ndarray(frame, "gray")))
        container.mux(video.encode())
    return path


def utterances(folder):
    """By id: the split, the text, the sound and the mouths."""
    corpus = Corpus(folder)
    return {
        data.ids[at]: (name, data.texts[at], data.sound(at), data.mouths(at) if corpus.summary["video"] else None)
        for name in SPLITS
        for data in [getattr(corpus, name)]
        for at in range(len(data))
    }


def encode_sound(path, samples, codec, rate=16000):
    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec, rate, layout="mono")
        for start in range(0, len(samples), rate):
            frame = av.AudioFrame.from_ndarray(samples[None, start : start + rate].astype(np.float32), "flt", "mono")
            frame.sample_rate, frame.pts = rate, start
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


@dataclass(frozen=True)
class Crashing:
    """Media of which "3" ends its process, as a decoder's crash would."""

    file: str

    def load(self):
        return os._exit(1) if self.file == "3" else Signals(tone())
