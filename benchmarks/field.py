"""Running training scripts under the watch, each in a fork of a process that has already imported torch."""

import itertools
import json
import multiprocessing
import os
import runpy
import sys
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["torch", "torch._dynamo", "nanbench.monitor.starting"])


class Run(NamedTuple):
    status: int
    out: str
    err: str
    findings: list[dict]
    notes: list[str]
    recovered: bool | None
    stored: dict


def born_line(script: Path) -> str | None:
    lines = enumerate(script.read_text().splitlines(), 1)
    return next((f"{script}:{number}" for number, line in lines if "# born" in line), None)


def _child(script: Path, folder: Path, arguments, prepare, options: dict) -> None:
    for number, name in ((1, "out.txt"), (2, "err.txt")):
        os.dup2(os.open(folder / name, os.O_WRONLY | os.O_CREAT | os.O_TRUNC), number)
    import atexit

    if prepare:
        prepare(folder, **options)
    sys.argv = [str(script), *arguments]
    os.chdir(folder)
    try:
        runpy.run_path(str(script), run_name="__main__")
    except Exception:
        sys.excepthook(*sys.exc_info())
        sys.exit(1)
    finally:
        atexit._run_exitfuncs()  # which a forked process would skip


def watch(folder: Path, late: bool = False, **options) -> None:
    import nanbench

    if late:
        make_numbers_late()
    nanbench.watch(folder, **options)


def make_numbers_late() -> None:
    """Stands in for a busy GPU: no number arrives until the watch waits for it, or for a later one."""
    from nanbench.monitor import readings

    sent = itertools.count()
    arrived = -1

    def send_to_host(tensor):
        number = next(sent)

        def wait() -> None:
            nonlocal arrived
            arrived = max(arrived, number)

        return tensor.clone(), SimpleNamespace(query=lambda: number <= arrived, synchronize=wait)

    readings.send_to_host = send_to_host


def run(script: Path, folder: Path, prepare=watch, arguments=(), **options) -> Run:
    """`prepare(folder, **options)` runs first, in the script's process."""
    folder.mkdir(parents=True, exist_ok=True)
    process = CONTEXT.Process(target=_child, args=(script, folder, arguments, prepare, options))
    process.start()
    process.join()
    stored = json.loads(path.read_text()) if (path := folder / "findings.json").exists() else {}
    printed = ((folder / name).read_text() for name in ("out.txt", "err.txt"))
    lists = stored.get("findings", []), stored.get("notes", [])
    return Run(process.exitcode, *printed, *lists, stored.get("recovered"), stored)
