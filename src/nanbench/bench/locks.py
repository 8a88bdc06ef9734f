"""One writer at a time in a folder. The system drops the lock of a killed process, so none is ever stale."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from nanbench.errors import InputError

_LOCK_FILE = ".lock"


@contextmanager
def writing_to(folder: Path, *, wait: bool = True) -> Iterator[None]:
    """Holds the folder for the block. If another process holds it, this waits, or else refuses."""
    from filelock import FileLock, Timeout

    folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder / _LOCK_FILE)
    try:
        lock.acquire(timeout=0)
    except Timeout:
        if not wait:
            raise InputError(f"{folder}: a job is still running here. Stop it, or let it end.") from None
        print(f"{folder}: waiting for another nanbench that is writing here", file=sys.stderr)
        lock.acquire()
    try:
        yield
    finally:
        lock.release()
