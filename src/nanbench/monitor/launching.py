"""Starting a command with the watch inside each of its Python processes.

This process becomes the command, so the output, the signals and the exit status are the command's own.
"""

import json
import os
import shutil
import signal
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import NoReturn

from nanbench.errors import InputError
from nanbench.findings.folders import claim

OPTIONS = "NANBENCH_WATCH"  # also in inject/sitecustomize.py


@dataclass(frozen=True)
class Options:
    """These are the command's options, as each of its processes gets them."""

    path: str = ""  # of findings.json
    mend: bool = False
    stop: bool = False
    emulate: str | None = None
    tensorboard: str | None = None


def launch(command: Sequence[str], out: Path, options: Options) -> NoReturn:
    if shutil.which(command[0]) is None:
        hint = f" For a script, write: python {command[0]}" if command[0].endswith(".py") else ""
        raise InputError(f"{command[0]}: no such command, or not executable.{hint}")
    path = claim(out).findings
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
