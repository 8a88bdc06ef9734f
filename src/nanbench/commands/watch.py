"""Run a training command unchanged, and say where, why and what cures it if it fails."""

from argparse import REMAINDER, ArgumentParser, Namespace
from pathlib import Path
from typing import NoReturn

from nanbench.errors import InputError
from nanbench.watching.launching import MOST_MENDS, launch


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--out", type=Path, default=Path("nanbench-watch"), metavar="DIR", help="default: nanbench-watch"
    )
    parser.add_argument(
        "--mend", action="store_true", help=f"apply a proven remedy and train on, up to {MOST_MENDS} times"
    )
    parser.add_argument("--stop", action="store_true", help="end the run at a failure that is not mended")
    parser.add_argument("words", nargs=REMAINDER, metavar="-- COMMAND", help="such as: -- python train.py")


def run(options: Namespace) -> NoReturn:
    if not (command := options.words[options.words[:1] == ["--"] :]):
        raise InputError("Give the training command after --, as in: nanbench watch -- python train.py")
    launch(command, options.out, mend=options.mend, stop=options.stop)
