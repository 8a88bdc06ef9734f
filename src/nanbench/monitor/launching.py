"""Starting a command with the watch inside each of its Python processes.

This process becomes the command, so the output, the signals and the exit status are the command's own.
"""

import fcntl
import json
import os
import shutil
import signal
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from itertools import count
from pathlib import Path
from typing import NoReturn

from nanbench.errors import InputError
from nanbench.findings.ledger import FINDINGS_FILE, Findings
from nanbench.findings.page import PAGE_FILE

OPTIONS = "NANBENCH_WATCH"  # also in inject/sitecustomize.py
MOST_MENDS = 10


@dataclass(frozen=True)
class Options:
    path: str = ""  # of findings.json
    mend: bool = False
    stop: bool = False
    emulate: str | None = None
    tensorboard: str | None = None


def _claim(out: Path) -> Path:
    """`out`, or a folder in it while another run has that. The command inherits the lock, and ends it by ending."""
    for folder in (out / f"run-{number}" if number > 1 else out for number in count(1)):
        folder.mkdir(parents=True, exist_ok=True)
        lock = os.open(folder / ".run.lock", os.O_CREAT | os.O_RDWR)
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(lock)
        else:
            os.set_inheritable(lock, True)
            break
    if folder != out:
        print(f"nanbench: another run is writing to {out}, so this one writes to {folder}.", file=sys.stderr)
    return folder


def _keep_earlier(folder: Path) -> None:
    if not (folder / FINDINGS_FILE).exists():
        return
    with suppress(InputError):  # one that cannot be read is kept too
        if not Findings.read(folder / FINDINGS_FILE).findings:
            return
    kept = next(path for number in count(1) if not (path := folder / f"earlier-{number}").exists())
    kept.mkdir()
    for path in (*folder.glob("incidents"), *folder.glob(f"*{PAGE_FILE}"), folder / FINDINGS_FILE):
        path.rename(kept / path.name)
    print(f"nanbench: the findings of the run before are now in {kept}.", file=sys.stderr)


def launch(command: Sequence[str], out: Path, options: Options) -> NoReturn:
    if shutil.which(command[0]) is None:
        hint = f" For a script, write: python {command[0]}" if command[0].endswith(".py") else ""
        raise InputError(f"{command[0]}: no such command, or not executable.{hint}")
    _keep_earlier(folder := _claim(out))
    Findings().write(path := folder.absolute() / FINDINGS_FILE)
    os.environ[OPTIONS] = json.dumps(
        {"options": asdict(replace(options, path=str(path))), "first_process": os.getpid()}
    )
    if options.emulate:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    inject = str(Path(__file__).with_name("inject"))
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [inject, os.environ.get("PYTHONPATH")]))
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # which Python ignores, and a command would inherit
        signal.signal(number, signal.SIG_DFL)
    os.execvp(command[0], list(command))
