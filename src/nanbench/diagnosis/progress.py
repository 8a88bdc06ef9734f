"""A long diagnosis says that it is still at work."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import count

QUIET_SECONDS = 10
_tick: ContextVar[Callable[[], None] | None] = ContextVar("tick", default=None)


def count_pass() -> None:
    tick = _tick.get()
    if tick:
        tick()


@contextmanager
def showing_progress(what: str) -> Iterator[None]:
    """Enter it before the script's own output is silenced."""
    stream = sys.stderr
    passes = count(1)
    started = spoke = time.monotonic()

    def tick() -> None:
        nonlocal spoke
        number = next(passes)
        now = time.monotonic()
        if now - spoke >= QUIET_SECONDS:
            spoke = now
            print(f"nanbench: {what}: pass {number}, after {now - started:.0f} s.", file=stream, flush=True)

    token = _tick.set(tick)
    try:
        yield
    finally:
        _tick.reset(token)
