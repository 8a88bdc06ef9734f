"""Run a training command unchanged, and say where and why it fails or is about to."""

from argparse import REMAINDER, ArgumentParser, Namespace
from pathlib import Path
from typing import NoReturn

from nanbench.errors import InputError
from nanbench.monitor.launching import Options, launch


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--out", type=Path, default=Path("nanbench-watch"), metavar="DIR", help="default: nanbench-watch"
    )
    parser.add_argument("--mend", action="store_true", help="apply a proven remedy, and train on")
    parser.add_argument("--stop", action="store_true", help="end the run at a failure that is not mended")
    parser.add_argument("--emulate", choices=("fp16", "bf16"), help="run a GPU's script on a CPU, in its arithmetic")
    parser.add_argument("--tensorboard", type=Path, metavar="DIR", help="also write the curves there")
    parser.add_argument("words", nargs=REMAINDER, metavar="-- COMMAND", help="such as: -- python train.py")


def run(options: Namespace) -> NoReturn:
    command = options.words[options.words[:1] == ["--"] :]
    if not command:
        raise InputError("Give the training command after --, as in: nanbench watch -- python train.py")
    board = str(options.tensorboard.absolute()) if options.tensorboard else None
    launch(
        command, options.out, Options(mend=options.mend, stop=options.stop, emulate=options.emulate, tensorboard=board)
    )
