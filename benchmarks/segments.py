"""The time to prepare the segments of one compressed recording, and of one ten times as long. Run it alone."""

import tempfile
import time
from pathlib import Path

import av
import numpy as np
from keeping import keep

from nanbench.bench.corpora.prepare import prepare
from nanbench.bench.corpora.sources import manifest

CODECS = {"mp3": "libmp3lame", "opus": "libopus", "m4a": "aac"}
RATE = 16_000


def write_recording(path: Path, seconds: int) -> None:
    noise = np.random.default_rng(0).normal(0, 0.05, (1, RATE)).astype(np.float32)
    with av.open(str(path), "w") as container:
        stream = container.add_stream(CODECS[path.suffix[1:]], RATE, layout="mono")
        for second in range(seconds):
            frame = av.AudioFrame.from_ndarray(noise, "flt", "mono")
            frame.sample_rate, frame.pts = RATE, second * RATE
            container.mux(stream.encode(frame))
        container.mux(stream.encode())


def seconds_to_prepare(ending: str, minutes: int) -> float:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_recording(folder / f"a.{ending}", 60 * minutes)
        rows = [f"a.{ending},one,{start},{start + 5}" for start in range(0, 60 * minutes, 6)]
        (folder / "m.csv").write_text("\n".join(["path,text,start,end", *rows]))
        started = time.perf_counter()
        prepare("segments", manifest.list_clips(folder / "m.csv"), folder / "out", jobs=1, max_lost=0)
        return time.perf_counter() - started


def main() -> None:
    lines = [["seconds to prepare", "2 minutes", "20 minutes", "ratio"]]
    for ending in CODECS:
        short, long = (seconds_to_prepare(ending, minutes) for minutes in (2, 20))
        lines.append([ending, f"{short:.1f}", f"{long:.1f}", f"{long / short:.1f}"])
    keep("segments", lines, "Noise, cut into segments of 5 s by one process.", every_core=True)


if __name__ == "__main__":
    main()
