"""Running `nanbench` commands side by side until a deadline, on a machine that has no Snakemake."""

import os
import subprocess
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from nanbench.files import read_text, write_text

_SECONDS_BETWEEN_LOOKS = 0.1


@dataclass(frozen=True)
class Task:
    """This is one command, which goes on from its own checkpoint if it is stopped."""

    arguments: list[str]
    result: Path  # the file that it writes last
    needs: "Task | None" = None

    @property
    def log(self) -> Path:
        return self.result.with_name("log.txt")

    @property
    def refusal(self) -> Path:
        """This file keeps a command that failed from taking more time. Deleting it has the command tried again."""
        return self.result.with_name("failed.txt")

    @property
    def is_waiting(self) -> bool:
        is_hopeless = self.refusal.exists() or (self.needs is not None and self.needs.refusal.exists())
        return not (self.result.exists() or is_hopeless)

    @property
    def is_ready(self) -> bool:
        return self.is_waiting and (self.needs is None or self.needs.result.exists())


def run_side_by_side(tasks: list[Task], at_once: int, until: float) -> Iterator[str]:
    """Starts the tasks in order, and yields the last words of each as it ends. Those left at `until` are stopped."""
    running: dict[Path, tuple[Task, subprocess.Popen[bytes]]] = {}
    try:
        while time.monotonic() < until:
            for task in tasks:
                if len(running) < at_once and task.result not in running and task.is_ready:
                    running[task.result] = task, _start(task)
            if not running:
                return
            time.sleep(_SECONDS_BETWEEN_LOOKS)
            for task, process in list(running.values()):
                if process.poll() is not None:
                    del running[task.result]
                    yield _last_words(task, process.returncode)
    finally:
        for _, process in running.values():
            process.terminate()
        for _, process in running.values():
            process.wait()


def _start(task: Task) -> subprocess.Popen[bytes]:
    task.log.parent.mkdir(parents=True, exist_ok=True)
    command = [sys.executable, "-m", "nanbench", *task.arguments, "--out", str(task.result.parent)]
    with task.log.open("wb") as log:
        return subprocess.Popen(command, stdout=log, stderr=log, env=os.environ | {"OMP_NUM_THREADS": "1"})


def _last_words(task: Task, status: int) -> str:
    words = read_text(task.log).strip().rpartition("\n")[2] or f"{task.result}: made"
    if task.result.exists():
        return words
    write_text(task.refusal, f"{words}\n")
    return f"{task.result.parent}: failed with status {status}. {words}"
