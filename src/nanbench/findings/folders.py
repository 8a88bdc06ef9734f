"""The folder of a run's findings. No file in it is overwritten, unless it is an empty result of the watch's own."""

import fcntl
import os
import sys
from itertools import count
from pathlib import Path
from typing import NamedTuple

from nanbench.errors import InputError
from nanbench.findings.ledger import FINDINGS_FILE, Findings
from nanbench.findings.page import PAGE_FILE, is_our_page


class Claim(NamedTuple):
    """The folder is this run's until `lock` is closed. A command that the process becomes inherits it."""

    findings: Path
    lock: int


def claim(out: Path) -> Claim:
    """Takes `out`, or a folder in it, and starts an empty findings.json there."""
    for folder in (out / f"run-{number}" if number > 1 else out for number in count(1)):
        folder.mkdir(parents=True, exist_ok=True)
        lock = None if _has_files_of_others(folder) else _lock(folder)
        if lock is not None:
            break
    assert lock is not None
    if folder != out:
        why = f"{out} has files of its own" if _has_files_of_others(out) else f"another run is writing to {out}"
        print(f"nanbench: {why}, so this run writes to {folder}.", file=sys.stderr)
    _keep_earlier(folder)
    path = folder.absolute() / FINDINGS_FILE
    Findings().write(path)
    return Claim(path, lock)


def _lock(folder: Path) -> int | None:
    lock = os.open(folder / ".run.lock", os.O_CREAT | os.O_RDWR)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(lock)
        return None
    os.set_inheritable(lock, True)
    return lock


def _pages(folder: Path) -> list[Path]:
    return [*folder.glob(PAGE_FILE), *folder.glob(f"rank[0-9]*-{PAGE_FILE}")]


def _has_files_of_others(folder: Path) -> bool:
    if not all(map(is_our_page, _pages(folder))):
        return True
    if not (folder / FINDINGS_FILE).exists():
        return (folder / "incidents").exists()
    try:
        Findings.read(folder / FINDINGS_FILE)
    except InputError:
        return True
    return False


def _keep_earlier(folder: Path) -> None:
    if not ((folder / FINDINGS_FILE).exists() and Findings.read(folder / FINDINGS_FILE).findings):
        return
    kept = next(path for number in count(1) if not (path := folder / f"earlier-{number}").exists())
    kept.mkdir()
    for path in (*folder.glob("incidents"), *_pages(folder), folder / FINDINGS_FILE):
        path.rename(kept / path.name)
    print(f"nanbench: the findings of the run before are now in {kept}.", file=sys.stderr)
