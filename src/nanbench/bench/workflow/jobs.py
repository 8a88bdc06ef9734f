"""One job of the workflow: its inputs, its arguments and what it asks of a scheduler."""

import json
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from nanbench.bench.config.run_spec import RunSpec
from nanbench.bench.config.suites import Resources

SNAKEMAKE_SYNTAX = re.compile(r"[{}\x00-\x1f]|<\w+>")  # wildcards and path variables
_WHOLE_MACHINE = 1000  # as `machine_share` in profiles/default/config.yaml
_CORES_FOR_A_GPU = 4  # one for the model, and three that make its batches


@dataclass(frozen=True)
class Job:
    """A rule of the Snakefile reads all its values from one of these."""

    inputs: list[str] = field(default_factory=list)
    arguments: list[str] = field(default_factory=list)
    resources: Resources = field(default_factory=Resources)
    processes: int = 1
    alone: bool = False

    @property
    def gpus(self) -> int:
        return self.resources.gpus

    @property
    def cores(self) -> int:
        return self.processes * (_CORES_FOR_A_GPU if self.gpus else 1)

    @property
    def memory_mb(self) -> int:
        return math.ceil(1000 * self.resources.memory_gb)

    @property
    def gpu_memory_mb(self) -> int:
        """Zero stands for a whole card."""
        return math.ceil(1000 * (self.resources.gpu_memory_gb or 0))

    @property
    def minutes(self) -> int:
        return math.ceil(60 * self.resources.hours)

    @property
    def machine_share(self) -> int:
        return _WHOLE_MACHINE if self.alone else 1


def each(jobs: Mapping[str, Job], name: str) -> Any:
    """Returns a rule's resource.

    It is a constant where all jobs agree, as calling functions is a third of a large dry run.
    """
    values = {getattr(job, name) for job in jobs.values()} or {getattr(Job(), name)}
    if len(values) == 1:
        return values.pop()
    return lambda wildcards: getattr(jobs[wildcards.name], name)


def setting_arguments(spec: RunSpec) -> list[str]:
    overrides = [part for key, value in spec.overrides.items() for part in ("--set", f"{key}={json.dumps(value)}")]
    return [*flag("size", spec.size), *overrides]


def recipe_arguments(spec: RunSpec, data: str) -> list[str]:
    return [spec.recipe, *flag("data", data), *flag("variant", spec.variant), *setting_arguments(spec)]


def flag(name: str, value: str) -> list[str]:
    """argparse takes a separate "-dropout" for a flag, and Snakemake drops an empty word."""
    if value[:1] in ("-", ""):
        return [f"--{name}={value}"]
    return [f"--{name}", value]
