"""What a record says of the machine and the software."""

import ctypes
import os
import platform
import resource
import subprocess
import sys
import time
from importlib import metadata
from pathlib import Path

import torch

from nanbench import __version__
from nanbench.bench.home import HOME

COMMIT_FILE = "commit.txt"  # in an export


def keep_freed_memory() -> None:
    """glibc gives each large tensor back to the system, and every update then pays to fault it in again.

    The largest are still given back: batches of varied length would leave holes of many GB among them.
    """
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3  # from malloc.h
        ctypes.CDLL(None).mallopt(mmap_threshold, 2**25)
        ctypes.CDLL(None).mallopt(trim_threshold, 2**30)


def hardware(device: torch.device, processes: int = 1) -> str:
    """Results are pooled only where this is the same."""
    if processes > 1:
        return f"{processes} × {hardware(device)}"
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    name = platform.processor() or platform.machine()
    info = Path("/proc/cpuinfo")
    if info.exists():
        names = (line.partition(":")[2] for line in info.read_text().splitlines() if line.startswith("model name"))
        name = " ".join(next(names, name).split())
    threads = torch.get_num_threads()
    count = "1 thread" if threads == 1 else f"{threads} threads"
    return f"{name}, {torch.backends.cpu.get_cpu_capability()}, {count}"


def is_cpu(hardware: str) -> bool:
    return hardware.endswith((" thread", " threads"))


def forget_peak_memory(device: torch.device) -> None:
    """A card's peak is the whole process's, which may have trained a teacher before this run."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)


def peak_memory_mb(device: torch.device) -> float:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device) / 2**20
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def versions() -> dict[str, str]:
    optional = {"espnet2": "espnet", "transformers": "transformers"}
    libraries = ["torch", "torchaudio", "numpy", *(name for module, name in optional.items() if module in sys.modules)]
    found = {name: metadata.version(name) for name in libraries}
    return {"nanbench": __version__, "python": platform.python_version()} | found


def commit() -> str | None:
    if (HOME / COMMIT_FILE).exists():
        return (HOME / COMMIT_FILE).read_text() or None
    if not (HOME / ".git").exists():
        return None
    command = ["git", "--no-optional-locks", "describe", "--always", "--dirty", "--abbrev=12", "--exclude=*"]
    try:
        return subprocess.run(command, cwd=HOME, capture_output=True, text=True).stdout.strip() or None
    except OSError:
        return None


def _process_seconds() -> float:
    """A child counts only once it has ended."""
    return sum(os.times()[:4])


class OtherWork:
    """This counts how many cores other processes keep busy from now on.

    A speed means little unless this is near zero.
    """

    def __init__(self) -> None:
        self._started, self._busy, self._own = time.monotonic(), self._busy_seconds(), _process_seconds()

    def own_seconds(self) -> float:
        """Returns this process's time, with that of its loaders, which are its children."""
        return _process_seconds() - self._own

    def cores(self, own: float) -> float | None:
        """`own` is the processor time of all this run's processes on this machine."""
        busy = self._busy_seconds()
        if busy is None or self._busy is None:
            return None
        return max(0.0, round((busy - self._busy - own) / (time.monotonic() - self._started), 2))

    @staticmethod
    def _busy_seconds() -> float | None:
        stat = Path("/proc/stat")
        if not stat.exists():
            return None
        return sum(map(int, stat.read_text().split()[1:4])) / os.sysconf("SC_CLK_TCK")
