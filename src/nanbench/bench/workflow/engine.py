"""What the Snakefile needs of Snakemake beyond its rules."""

import atexit
import functools
import io
import os
import sys
from argparse import Namespace
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, redirect_stderr
from pathlib import Path
from typing import Any, cast

import yaml

from nanbench.bench.home import HOME, PACKAGE
from nanbench.bench.workflow.announcements import opening_words
from nanbench.bench.workflow.cost import estimate
from nanbench.bench.workflow.plan import Plan
from nanbench.bench.workflow.staleness import settle
from nanbench.errors import IN_WORKFLOW, REFUSED, InputError
from nanbench.files import read_text

_TRAINING_GOALS = ("train", "prepare", "summary.json", "record.json")


@contextmanager
def plain_errors() -> Iterator[None]:
    """Snakemake would print a traceback for any other exception."""
    try:
        yield
    except InputError as error:
        raise SystemExit(f"nanbench: {error}") from None


@functools.cache
def _command_line() -> Namespace:
    """Returns its options, with what the profiles add.

    Snakemake gives a workflow most of this only after reading it.
    """
    from snakemake.cli import parse_args

    is_snakemake = "snakemake" in sys.argv[0]  # when called from Python, the arguments are another program's
    with redirect_stderr(io.StringIO()):  # it would name the profile a second time
        return cast(Namespace, parse_args(sys.argv[1:] if is_snakemake else [])[1])


def as_typed(config: Mapping[str, Any]) -> dict[str, Any]:
    """Snakemake reads out=2024_01_10 as the number 20240110, and out=1.10 as 1.1."""
    from snakemake_interface_executor_plugins.utils import maybe_base64

    typed: dict[str, Any] = {}
    for path in _command_line().configfile or ():
        typed |= yaml.load(read_text(Path(path)), yaml.BaseLoader) or {}
    typed |= dict(entry.partition("=")[::2] for entry in maybe_base64(None)(_command_line().config or []))
    return {key: value if isinstance(value, str) else typed.get(key, value) for key, value in config.items()}


def typed_goals() -> list[str]:
    return list(_command_line().targets or [])


def review(plan: Plan, *, is_main_process: bool) -> None:
    """Refuses wrong goals, stale work, and a job that the scheduler would never let end, before any job starts."""
    line = _command_line()
    goals = typed_goals()
    plan.require_goals(goals)
    if not is_main_process or line.lint:
        return
    is_forced = line.forceall or any(name.endswith(_TRAINING_GOALS) for name in line.forcerun or ())
    settle(plan, is_forced=is_forced, is_dry_run=line.dryrun)
    if "publish" not in goals:
        print(opening_words(plan), end="", file=sys.stderr)
    is_scheduled = line.executor not in (None, "local", "dryrun", "touch")
    if "publish" in goals or not (line.dryrun or is_scheduled):
        return
    given = dict(entry.partition("=")[::2] for entry in line.set_resources or ())
    cost = estimate(plan, on_gpu=given.get("train:gpu", "0") != "0")
    if line.dryrun:
        atexit.register(print, cost)  # as the last words, where it is seen
    else:
        print(cost, file=sys.stderr)
    if is_scheduled and (minutes := given.get("train:runtime", "0")).isdecimal():  # or it is an expression
        cost.require_within(1 + (line.retries or 0), int(minutes))


def prepare_jobs() -> None:
    """Tells the jobs and envs/conda.post-deploy.sh where they are, and changes how Snakemake treats a failed job."""
    from snakemake.jobs import Job
    from snakemake.persistence import PersistenceBase

    os.environ.update({IN_WORKFLOW: "1", "NANBENCH_HOME": str(HOME), "NANBENCH_PACKAGE": str(PACKAGE)})

    def retries(job: Any) -> int:
        logs = filter(Path.is_file, map(Path, job.log))
        if any(REFUSED.encode() in log.read_bytes() for log in logs):
            return 0
        return int(job.rule.restart_times)

    Job.restart_times = property(retries)  # Snakemake itself retries whatever the exit status

    async def keep_outputs(_job: Any, *_args: Any, **_kwargs: Any) -> None:
        """Every output appears whole or not at all. So a record is good even if its job was killed a moment later."""

    Job.cleanup = keep_outputs
    # A copy that outlived a kill could later take the place of a newer record.
    PersistenceBase.backup_output = lambda _self, _path: None
    PersistenceBase.restore_output = lambda _self, _path: False
