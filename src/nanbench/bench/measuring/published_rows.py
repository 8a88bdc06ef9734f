"""The published runs that need only sound, as commands for a borrowed GPU, the most valuable first."""

import json
from collections.abc import Iterator
from pathlib import Path

from nanbench.bench.config.protocol import BASELINES
from nanbench.bench.config.run_spec import RunSpec
from nanbench.bench.config.suites import find_suite
from nanbench.bench.data.targets import TARGETS_FILE
from nanbench.bench.measuring.gpu_checks import runnable_recipes
from nanbench.bench.measuring.side_by_side import Task
from nanbench.bench.records import RECORD_FILE

_FIRST_SEEDS = 3  # every row gets these before any gets more


def published_runs(precisions: tuple[str, ...], seeds: int) -> list[RunSpec]:
    """The suite `main` lists its rows by their value. Within a row, each seed's six cells come together."""
    path, suite = find_suite("main")
    recipes = runnable_recipes()
    rows: dict[tuple[str, float, int], dict[str, RunSpec]] = {}
    for group, spec in suite.specs(path):
        is_of_the_tables = group.corpus == "grid" and spec.variant in BASELINES and not group.is_sweep
        can_run = spec.recipe in recipes and spec.precision in precisions and not spec.reads_video
        if is_of_the_tables and can_run and spec.seed < seeds:
            rows.setdefault((spec.recipe, spec.stress, spec.config.updates), {}).setdefault(spec.computation, spec)
    specs = [spec for row in rows.values() for spec in sorted(row.values(), key=lambda spec: spec.seed)]
    return sorted(specs, key=lambda spec: spec.seed >= _FIRST_SEEDS)


def tasks_for(specs: list[RunSpec], data: Path, out: Path, updates: int | None) -> Iterator[Task]:
    """`updates` cuts every run short, as for a rehearsal."""
    _, suite = find_suite("main")
    memory_mb = round(1000 * (suite.resources.gpu_memory_gb or 0))
    targets: dict[str, Task] = {}
    for spec in (_cut_short(spec, updates) if updates else spec for spec in specs):
        common = [spec.recipe, f"--data={data}", f"--size={spec.size}", f"--variant={spec.variant}"]
        common += [f"--set={key}={json.dumps(value)}" for key, value in spec.overrides.items()]
        own = [f"--precision={spec.precision}", f"--stress={spec.stress!r}", f"--seed={spec.seed}"]
        own += ["--own-gpu", f"--gpu-memory={memory_mb}"]
        needs = None
        if spec.targets_key:
            if spec.targets_key not in targets:
                targets[spec.targets_key] = Task(
                    ["targets", *common], out / "targets" / spec.targets_key / TARGETS_FILE
                )
                yield targets[spec.targets_key]
            needs = targets[spec.targets_key]
            own.append(f"--targets={needs.result.parent}")
        yield Task(["train", *common, *own], out / "cells" / f"{spec.name}-{spec.key}" / RECORD_FILE, needs)


def _cut_short(spec: RunSpec, updates: int) -> RunSpec:
    short = {"updates": updates, "decoding.utterances": 2} | (
        {"labels.teacher.updates": updates} if spec.teacher else {}
    )
    return RunSpec.of(
        spec.recipe, spec.variant, spec.precision, spec.size, spec.stress, spec.seed, {**spec.overrides, **short}
    )
