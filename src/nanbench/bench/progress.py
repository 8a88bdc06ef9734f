"""Progress on standard error: a bar on a terminal, and a line now and then in a log."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_SECONDS_BETWEEN_LINES = 20


@contextmanager
def progress(title: str, total: int, *, silent: bool = False) -> Iterator[Callable[[int, str], None]]:
    """Yields `show(done, note)`."""
    if silent:
        yield lambda done, note: None
        return
    if sys.stderr.isatty():
        from rich.console import Console
        from rich.markup import escape
        from rich.progress import MofNCompleteColumn, Progress, TextColumn

        columns = (*Progress.get_default_columns(), MofNCompleteColumn(), TextColumn("{task.fields[note]}"))
        with Progress(*columns, console=Console(stderr=True), refresh_per_second=2) as bar:
            task = bar.add_task(escape(title), total=total, note="")
            yield lambda done, note: bar.update(task, completed=done, note=note)
        return

    last_line = time.monotonic()

    def show(done: int, note: str) -> None:
        nonlocal last_line
        if done == total or time.monotonic() - last_line > _SECONDS_BETWEEN_LINES:
            last_line = time.monotonic()
            print(f"{title}: {done}/{total} {note}".rstrip(), file=sys.stderr, flush=True)

    yield show
