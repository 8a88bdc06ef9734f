"""Run the workflow in this folder. All arguments go to Snakemake."""

import os
import sys
from argparse import REMAINDER, ArgumentParser, Namespace
from pathlib import Path
from typing import NoReturn


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("arguments", nargs=REMAINDER)


def run(options: Namespace) -> NoReturn:
    from nanbench.bench.home import HOME

    # The rules call `nanbench`, which must be this one even if its environment is not activated.
    os.environ["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])
    snakemake = [sys.executable, "-m", "snakemake", "--snakefile", str(HOME / "Snakefile")]
    os.execv(sys.executable, [*snakemake, *options.arguments])
