"""How the time and peak memory of `nanbench prepare` grow when a corpus is ten times as large."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from keeping import keep

from nanbench.files import read_json

GRID_CLIPS = 100  # as finding the faces is slow


def enlarge(kind: str, source: Path, folder: Path, copies: int) -> None:
    """The same files again under other speakers' names, as links."""
    for copy in range(copies):
        for path in (
            sorted(path for path in source.rglob("*") if path.suffix in (".mp4", ".mpg"))[:GRID_CLIPS]
            if kind == "grid"
            else ()
        ):
            (folder / f"s{copy + 1}").mkdir(parents=True, exist_ok=True)
            (folder / f"s{copy + 1}" / path.name).symlink_to(path.resolve())
        for path in source.glob("*/*/*/*") if kind == "librispeech" else ():
            part, speaker, chapter, name = path.relative_to(source).parts
            target = folder / part / f"{copy}x{speaker}" / chapter / f"{copy}x{name}"
            target.parent.mkdir(parents=True, exist_ok=True)
            if path.suffix == ".txt":
                target.write_text("".join(f"{copy}x{line}\n" for line in path.read_text().splitlines()))
            else:
                target.symlink_to(path.resolve())


def measure(kind: str, source: Path, copies: int) -> tuple[float, float, float, float]:
    """Utterances, their minutes, the seconds taken, and the megabytes of the largest process."""
    with tempfile.TemporaryDirectory() as scratch:
        enlarge(kind, source, Path(scratch, "source"), copies)
        command = [sys.executable, "-m", "nanbench", "prepare", kind, f"{scratch}/source", "--out", f"{scratch}/out"]
        started, process = time.perf_counter(), subprocess.Popen(command, stdout=sys.stderr)
        _, status, usage = os.wait4(process.pid, 0)
        assert status == 0
        taken, summary = time.perf_counter() - started, read_json(Path(scratch, "out/summary.json"))
        return summary["utterances"], summary["seconds"] / 60, taken, usage.ru_maxrss / 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=["grid", "librispeech"])
    parser.add_argument("source", type=Path)
    options = parser.parse_args()
    once, tenfold = (measure(options.kind, options.source, copies) for copies in (1, 10))
    lines = [[options.kind, "once", "tenfold", "ratio"]]
    styles = {"utterances": ",.0f", "minutes of speech": ".0f", "seconds to prepare": ".1f", "peak MB": ".0f"}
    for (name, style), small, large in zip(styles.items(), once, tenfold, strict=True):
        lines.append([name, format(small, style), format(large, style), f"{large / small:.2f}"])
    keep(f"prepare-{options.kind}", lines, every_core=True)


if __name__ == "__main__":
    main()
