"""What a plan will cost, from counted arithmetic and the speed of a device."""

import json
import subprocess
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from nanbench import __version__
from nanbench.bench.config.recipes import find_recipe
from nanbench.bench.config.run_spec import RunSpec, digest
from nanbench.bench.workflow.jobs import Job
from nanbench.bench.workflow.plan import Plan
from nanbench.errors import InputError
from nanbench.files import read_json, write_json


class Speed(NamedTuple):
    """This is what a device does in a second."""

    flops: float
    moved_bytes: float
    operations: float


# Assumed shares of NVIDIA's figures for an A100: 19.5 TFLOPS in fp32, 312 in half precision, and 1.6 TB/s.
A100_FP32 = Speed(12e12, 1.2e12, 80_000)
A100_HALF = Speed(110e12, 1.2e12, 80_000)
_EMULATION = 1.3  # how much longer a CPU takes in half precision
_CHECKS, _START_SECONDS = 1.1, 10  # held-out checks and scoring; starting a job
_FEWEST_TURNS = 20  # of a timing, for both sides
_STORED_BYTES = 4 + 4 * 12  # for each weight: the model, and four checkpoints with Adam's state


class Estimate(NamedTuple):
    """This is what one job is expected to take."""

    name: str
    job: Job
    hours: float  # from its start to its end
    memory_bytes: float = 0
    disk_bytes: float = 0


@dataclass(frozen=True)
class Cost:
    """These are the estimates of a plan's jobs, and the recipes that could not be counted."""

    estimates: list[Estimate]
    uncounted: dict[str, str]  # by recipe, why

    def hours(self, *, on_gpu: bool) -> float:
        return sum(each.hours * each.job.processes for each in self.estimates if bool(each.job.gpus) == on_gpu)

    def lines(self) -> Iterator[str]:
        hours = self.hours(on_gpu=True)
        if hours:
            yield f"time         {_rounded(hours)} GPU-hours, at assumed speeds of an A100 that no run has confirmed"
        hours = self.hours(on_gpu=False)
        if hours:
            yield f"time         {_rounded(hours)} core-hours, at this CPU's measured speed"
        if self.estimates:
            longest = max(self.estimates, key=lambda each: each.hours)
            memory = max(each.memory_bytes for each in self.estimates)
            disk = sum(each.disk_bytes for each in self.estimates)
            devices = f" on {longest.job.processes} GPUs" if longest.job.gpus > 1 else ""
            yield f"longest job  {_rounded(longest.hours)} hours{devices}: {longest.name}"
            yield f"memory       {_rounded(memory / 1e9)} GB of tensors on a device"
            yield f"disk         {_rounded(disk / 1e9)} GB, besides the corpora"
        yield from (f"not counted  {recipe} ({problem})" for recipe, problem in self.uncounted.items())

    def __str__(self) -> str:
        head = f"Estimated cost of the {len(self.estimates)} jobs that may be left, without preparing the corpora:"
        return "\n  ".join([head, *self.lines()])

    def require_within(self, attempts: int, minutes: int = 0) -> None:
        """Each attempt goes on from the last one's checkpoint. `minutes` replaces what each job asks for."""
        late = [(each, (minutes or each.job.minutes) / 60) for each in self.estimates]
        late = [(each, limit) for each, limit in late if each.hours > attempts * limit]
        if late:
            worst, limit = max(late, key=lambda pair: pair[0].hours)
            raise InputError(
                f"{len(late)} job(s) could not end in time. "
                f"{worst.name} needs about {_rounded(worst.hours)} hours, and "
                f"the scheduler gives it {attempts} × {limit:g} hours. Raise `hours` or `gpus` under the suite's "
                "`resources`, or raise --retries."
            )


def _rounded(value: float) -> str:
    return f"{float(f'{value:.2g}'):,.10g}"


def _request(spec: RunSpec, *, on_gpu: bool = False) -> str:
    """A recipe's variants are counted as one. On a GPU, half precision has other bytes and many more operations."""
    shaping = {
        key: value for key, value in spec.overrides.items() if key.startswith(("model", "pretraining", "batches"))
    }
    variant = "reported" if "reported" in find_recipe(spec.recipe)[1].variants else spec.variant
    precision = "fp16" if on_gpu and spec.precision != "fp32" else "fp32"
    names = {"recipe": spec.recipe, "variant": variant, "precision": precision, "size": spec.size}
    return json.dumps(names | {"overrides": shaping})


def _count_path(request: str) -> Path:
    """A count takes some seconds, so it is kept for as long as the settings and the code stay the same."""
    counted = RunSpec.of(**json.loads(request))
    return Path(".snakemake", "nanbench-counts", f"{digest([counted.key, counted.code, __version__])}.json")


def _counts(requests: Iterable[str]) -> tuple[Speed, dict[str, dict[str, Any]]]:
    paths = {request: _count_path(request) for request in dict.fromkeys(requests)}
    found = {request: read_json(path) for request, path in paths.items() if path.exists()}
    missing = [request for request in paths if request not in found]
    if missing:
        print(f"nanbench: counting the arithmetic of {len(missing)} model(s), to estimate the cost", file=sys.stderr)
    command = [sys.executable, "-m", "nanbench.bench.measuring.workload"]
    done = subprocess.run(command, input="".join(f"{line}\n" for line in missing), capture_output=True, text=True)
    speed, *answers = list(map(json.loads, done.stdout.splitlines())) or [[1, 1, 1]]
    for request, work in zip(missing, answers, strict=False):
        found[request] = work
        if "problem" not in work:
            write_json(paths[request], work)
    return Speed(*speed), {request: found.get(request, {"problem": "the count was killed"}) for request in paths}


def _batch_seconds(batch: list[float], precision: str, cpu: Speed | None) -> float:
    speed = cpu or (A100_FP32 if precision == "fp32" else A100_HALF)
    arithmetic, moving, calling = (amount / rate for amount, rate in zip(batch, speed, strict=True))
    if cpu:
        return (arithmetic + moving + calling) * (1 if precision == "fp32" else _EMULATION)
    return max(arithmetic + moving, calling)  # the host runs ahead of the card


def _training_seconds(spec: RunSpec, job: Job, work: dict[str, Any], cpu: Speed) -> float:
    config = spec.config
    start = 0
    end = config.last_update
    if "--pretrained" in job.arguments:
        start = config.pretraining_updates
    elif "--from" in job.arguments:
        start = max(0, end - config.check_interval)
    pretraining = max(0, min(config.pretraining_updates, end) - start)
    stages = [
        (config.pretraining, work["batches"][0], pretraining),
        (config, work["batches"][-1], end - start - pretraining),
    ]
    return _CHECKS * sum(
        updates
        * -(-stage.batches.accumulate * stage.batches.enlarge // job.processes)
        * _batch_seconds(batch, spec.precision, None if job.gpus else cpu)
        for stage, batch, updates in stages
        if stage
    )


def estimate(plan: Plan, *, on_gpu: bool = False) -> Cost:
    """A run that turns NaN ends sooner, and a sweep may stop at a lower rate, so a suite often costs less."""
    specs, timed = plan.left_to_do()
    requests = {
        name: _request(spec, on_gpu=on_gpu or bool(plan.training.train[name].gpus)) for name, spec in specs.items()
    }
    cpu, counts = _counts([*requests.values(), *(_request(some[0]) for _, some in timed.values())])
    estimates = []
    uncounted = {}
    for name, spec in specs.items():
        work = counts[requests[name]]
        if "problem" in work:
            uncounted[spec.recipe] = work["problem"]
            continue
        job = plan.training.train[name]
        gradients = 4 * work["parameters"]
        if on_gpu and not job.gpus:
            job = replace(job, resources=job.resources.model_copy(update={"gpus": 1}))
        hours = (_START_SECONDS + _training_seconds(spec, job, work, cpu)) / 3600
        estimates.append(Estimate(name, job, hours, work["peak_bytes"] + gradients, _STORED_BYTES * work["parameters"]))
    for name, (seconds, some) in timed.items():
        work = counts[_request(some[0])]
        if "problem" not in work:
            job = plan.measuring.speed[name]
            turn = _batch_seconds(work["batches"][0], "fp32", None if job.gpus else cpu)
            hours = (_START_SECONDS + len(some) * max(seconds, _FEWEST_TURNS * turn)) / 3600
            estimates.append(Estimate(f"speed/{name}", job, hours))
    return Cost(estimates, uncounted)
