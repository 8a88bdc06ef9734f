"""How the time and peak memory of `nanbench prepare` grow when a corpus is ten times as large."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from nanbench.bench.report.formats import markdown_table


def enlarge(kind: str, source: Path, folder: Path, copies: int) -> None:
    """The same files again under other speakers' names, as links."""
    for copy in range(copies):
        for path in source.rglob("*.mp4") if kind == "grid" else ():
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


def measure(kind: str, source: Path, copies: int) -> tuple[float, float]:
    """Seconds, and the megabytes of the largest process."""
    with tempfile.TemporaryDirectory() as scratch:
        enlarge(kind, source, Path(scratch, "source"), copies)
        command = [sys.executable, "-m", "nanbench", "prepare", kind, f"{scratch}/source", "--out", f"{scratch}/out"]
        started, process = time.perf_counter(), subprocess.Popen(command, stdout=sys.stderr)
        _, status, usage = os.wait4(process.pid, 0)
        assert status == 0
        return time.perf_counter() - started, usage.ru_maxrss / 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=["grid", "librispeech"])
    parser.add_argument("source", type=Path)
    options = parser.parse_args()
    once, tenfold = (measure(options.kind, options.source, copies) for copies in (1, 10))
    lines = [[options.kind, "once", "tenfold", "ratio"]]
    for name, small, large in zip(("seconds", "peak MB"), once, tenfold, strict=True):
        lines.append([name, f"{small:.1f}", f"{large:.1f}", f"{large / small:.2f}"])
    print(markdown_table(lines))


if __name__ == "__main__":
    main()
