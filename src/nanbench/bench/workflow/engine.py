"""What the Snakefile needs of Snakemake beyond its rules."""

import atexit
import functools
import os
import sys
from argparse import Namespace
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml

from nanbench.bench.home import HOME, PACKAGE
from nanbench.errors import IN_WORKFLOW, REFUSED, InputError
from nanbench.files import read_text


@contextmanager
def plain_errors() -> Iterator[None]:
    """Snakemake would print a traceback for any other exception."""
    try:
        yield
    except InputError as error:
        raise SystemExit(f"nanbench: {error}") from None


@functools.cache
def _command_line() -> Namespace:
    from snakemake.cli import get_argument_parser

    is_snakemake = "snakemake" in sys.argv[0]  # when called from Python, the arguments are another program's
    return get_argument_parser().parse_known_args(sys.argv[1:] if is_snakemake else [])[0]


def command_line_goals() -> list[str]:
    """Snakemake gives a workflow its targets only after reading it, which is too late to help with a wrong one."""
    return list(_command_line().targets or [])


def as_typed(config: Mapping[str, Any]) -> dict[str, Any]:
    """Snakemake reads out=2024_01_10 as the number 20240110, and out=1.10 as 1.1."""
    from snakemake_interface_executor_plugins.utils import maybe_base64

    typed: dict[str, Any] = {}
    for path in _command_line().configfile or ():
        typed |= yaml.load(read_text(Path(path)), yaml.BaseLoader) or {}
    typed |= dict(entry.partition("=")[::2] for entry in maybe_base64(None)(_command_line().config or []))
    return {key: value if isinstance(value, str) else typed.get(key, value) for key, value in config.items()}


def warn(messages: Iterable[str]) -> None:
    """At once, and again as the last words, where they are seen."""
    for message in messages:
        print(f"nanbench: {message}", file=sys.stderr)
        atexit.register(print, f"nanbench: {message}", file=sys.stderr)


def prepare_jobs() -> None:
    """Tells the jobs and envs/conda.post-deploy.sh where they are, and spares a refused job its retries."""
    from snakemake.jobs import Job

    os.environ.update({IN_WORKFLOW: "1", "NANBENCH_HOME": str(HOME), "NANBENCH_PACKAGE": str(PACKAGE)})

    def retries(job: Any) -> int:
        logs = filter(Path.is_file, map(Path, job.log))
        return 0 if any(REFUSED.encode() in log.read_bytes() for log in logs) else int(job.rule.restart_times)

    Job.restart_times = property(retries)  # Snakemake itself retries whatever the exit status
