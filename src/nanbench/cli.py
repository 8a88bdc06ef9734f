"""The `nanbench` command. Each subcommand imports its heavy libraries only when it runs."""

import argparse
import gc
import io
import os
import sys
from collections.abc import Sequence

from nanbench import __version__
from nanbench.commands import (
    check_gpu,
    download,
    explain,
    export,
    listing,
    measure_gpu,
    memory,
    prepare,
    pretrained,
    report,
    reproduce,
    run,
    score,
    speed,
    targets,
    train,
    verdicts,
    watch,
)
from nanbench.errors import IN_WORKFLOW, REFUSED, InputError, require_known

_COMMANDS = {
    "watch": watch,
    "run": run,
    "list": listing,
    "download": download,
    "prepare": prepare,
    "targets": targets,
    "train": train,
    "speed": speed,
    "memory": memory,
    "score": score,
    "report": report,
    "verdicts": verdicts,
    "explain": explain,
    "reproduce": reproduce,
    "pretrained": pretrained,
    "export": export,
    "check-gpu": check_gpu,
    "measure-gpu": measure_gpu,
}
_TOOL_COMMANDS = ("watch", "explain", "verdicts")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("nanbench", description="Why speech models turn NaN, and what cures it.")
    parser.add_argument("--version", action="version", version=f"nanbench {__version__}")
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, command in _COMMANDS.items():
        command.add_arguments(
            subparsers.add_parser(name, help=command.__doc__, description=command.__doc__, allow_abbrev=False)
        )
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if argv is None else argv)
    gc.set_threshold(50_000)  # at the usual 700, collecting takes a fifth of the time of importing torch
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # as stderr does in any locale
    try:
        if arguments and not arguments[0].startswith("-"):
            require_known("command", arguments[0], _COMMANDS)
            if arguments[0] not in _TOOL_COMMANDS and sys.version_info < (3, 12):
                raise InputError(f'"{arguments[0]}" is part of the benchmark, which needs Python 3.12 or later.')
        if arguments[:1] == ["run"]:  # all the rest is Snakemake's to parse
            return run.run(argparse.Namespace(arguments=arguments[1:]))
        options = _parser().parse_args(arguments, argparse.Namespace(argv=arguments))
        return _COMMANDS[options.command].run(options) or 0
    except InputError as error:
        print(f"nanbench: {error}", file=sys.stderr)
        if IN_WORKFLOW in os.environ:
            print(REFUSED, file=sys.stderr)
        return 2
    except ModuleNotFoundError as error:  # as in an export, or after `pip install --no-deps`
        print(f'nanbench: this needs the package "{error.name}", which is not installed here.', file=sys.stderr)
        return 2
    except BrokenPipeError:  # as when piped into `head`
        return 141
    except OSError as error:
        print(f"nanbench: {f'{error.filename}: ' if error.filename else ''}{error.strerror or error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("nanbench: stopped. The same command goes on from here.", file=sys.stderr)
        return 130
