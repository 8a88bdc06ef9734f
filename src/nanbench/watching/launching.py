"""Starting a command with the watch inside each of its Python processes.

This process becomes the command, so the output, the signals and the exit status are the command's own.
"""

import json
import os
import shutil
import signal
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from nanbench.errors import InputError
from nanbench.watching.findings import FINDINGS_FILE, Findings

OPTIONS = "NANBENCH_WATCH"  # also in inject/sitecustomize.py
MOST_MENDS = 10


def launch(command: Sequence[str], out: Path, *, mend: bool, stop: bool) -> NoReturn:
    if shutil.which(command[0]) is None:
        hint = f" For a script, write: python {command[0]}" if command[0].endswith(".py") else ""
        raise InputError(f"{command[0]}: no such command, or not executable.{hint}")
    path = out.absolute() / FINDINGS_FILE
    Findings().write(path)
    os.environ[OPTIONS] = json.dumps({"path": str(path), "mend": mend, "stop": stop, "first_process": os.getpid()})
    inject = str(Path(__file__).with_name("inject"))
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [inject, os.environ.get("PYTHONPATH")]))
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # which Python ignores, and a command would inherit
        signal.signal(number, signal.SIG_DFL)
    os.execvp(command[0], list(command))
