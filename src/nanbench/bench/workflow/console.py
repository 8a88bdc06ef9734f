"""What a running workflow prints: a line for each job that ends. Snakemake's own account goes to its log."""

import logging
import re
import sys
import threading
import time
from collections.abc import Iterable
from pathlib import Path

from nanbench.errors import REFUSED

_QUIET_SECONDS = 60  # after which the running jobs say how far they are
_MOST_LINES = 20  # of one job's log
# A job's own progress, and what ESPnet says whenever it is imported.
_CHATTER = re.compile(r": (\d+/\d+( |$)|going on from update)|^Failed to import Flash Attention")


def _lines(logs: Iterable[str]) -> list[str]:
    return [line for log in map(Path, logs) if log.is_file() for line in log.read_text(errors="replace").splitlines()]


def _last_words(logs: Iterable[str]) -> list[str]:
    return [line for line in _lines(logs) if line.strip() and not _CHATTER.search(line)][-_MOST_LINES:]


class _Console(logging.Filter):
    """Lets Snakemake's warnings through, and speaks in place of the rest."""

    def __init__(self) -> None:
        super().__init__()
        self._running: dict[int, list[str]] = {}  # the logs of each job
        self._ended: list[str] = []
        self._spoke = time.monotonic()

    def filter(self, record: logging.LogRecord) -> bool:
        facts = vars(record)
        match str(facts.get("event")):
            case "job_info":
                self._running[facts["jobid"]] = list(facts["log"])
            case "job_finished":
                self._ended += _last_words(self._running.pop(facts["job_id"], []))
            case "progress" if self._ended:
                self._say(f"[{facts['done']}/{facts['total']}] " + "\n  ".join(self._ended))
                self._ended = []
            case "job_error" if logs := self._running.pop(facts["jobid"], []):
                words = _last_words(logs)
                self._say("\n  ".join([f"A job failed. Its log is {logs[0]}", *words]))
                return REFUSED not in words  # otherwise Snakemake's account has the command, and a scheduler's reason
            case "job_error":
                return False
        return record.levelno >= logging.WARNING

    def break_silences(self) -> None:
        while True:
            time.sleep(_QUIET_SECONDS / 4)
            if time.monotonic() - self._spoke > _QUIET_SECONDS:
                latest = [line for logs in list(self._running.values()) for line in _lines(logs)[-1:]]
                self._say("  " + ("; ".join(latest[:2]) or "waiting") + f" ({len(self._running)} running)")

    def _say(self, text: str) -> None:
        self._spoke = time.monotonic()
        print(text, file=sys.stderr, flush=True)


def show_progress(logs: Iterable[str]) -> None:
    console = _Console()
    for handler in logging.getLogger("snakemake.logging").handlers:
        if handler.name == "DefaultStreamHandler":
            handler.addFilter(console)
    threading.Thread(target=console.break_silences, daemon=True).start()
    print(f"Snakemake's own output, with each command, is in {', '.join(logs)}", file=sys.stderr)
