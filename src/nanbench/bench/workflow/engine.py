"""What the Snakefile needs of Snakemake beyond its rules."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from nanbench.bench.home import HOME, PACKAGE
from nanbench.errors import IN_WORKFLOW, REFUSED, InputError


@contextmanager
def plain_errors() -> Iterator[None]:
    """Snakemake would print a traceback for any other exception."""
    try:
        yield
    except InputError as error:
        raise SystemExit(f"nanbench: {error}") from None


def command_line_goals() -> list[str]:
    """Snakemake gives a workflow its targets only after reading it, which is too late to help with a wrong one."""
    from snakemake.cli import get_argument_parser

    if "snakemake" not in sys.argv[0]:  # called from Python, so these arguments are another program's
        return []
    return list(get_argument_parser().parse_known_args(sys.argv[1:])[0].targets or [])


def prepare_jobs() -> None:
    """Tells the jobs and envs/conda.post-deploy.sh where they are, and spares a refused job its retries."""
    from snakemake.jobs import Job

    os.environ.update({IN_WORKFLOW: "1", "NANBENCH_HOME": str(HOME), "NANBENCH_PACKAGE": str(PACKAGE)})

    def retries(job: Any) -> int:
        logs = filter(Path.is_file, map(Path, job.log))
        return 0 if any(REFUSED.encode() in log.read_bytes() for log in logs) else int(job.rule.restart_times)

    Job.restart_times = property(retries)  # Snakemake itself retries whatever the exit status
