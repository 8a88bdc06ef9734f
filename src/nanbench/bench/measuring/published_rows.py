"""The published runs that need only sound, as commands for a borrowed GPU, the most valuable first."""

import json
from collections.abc import Iterator
from pathlib import Path

from nanbench.bench.config.cell import Cell
from nanbench.bench.config.protocol import BASELINES
from nanbench.bench.config.suites import find_suite
from nanbench.bench.data.targets import TARGETS_FILE
from nanbench.bench.measuring.gpu_checks import runnable_recipes
from nanbench.bench.measuring.side_by_side import Task
from nanbench.bench.records import RECORD_FILE

_FIRST_SEEDS = 3  # every row gets these before any gets more


def published_runs(precisions: tuple[str, ...], seeds: int) -> list[Cell]:
    """The suite `main` lists its rows by their value. Within a row, each seed's six cells come together."""
    path, suite = find_suite("main")
    recipes = runnable_recipes()
    rows: dict[tuple[str, float, int], dict[str, Cell]] = {}
    for group, cell in suite.cells(path):
        is_of_the_tables = group.corpus == "grid" and cell.variant in BASELINES and not group.is_sweep
        can_run = cell.recipe in recipes and cell.precision in precisions and not cell.reads_video
        if is_of_the_tables and can_run and cell.seed < seeds:
            rows.setdefault((cell.recipe, cell.stress, cell.config.updates), {}).setdefault(cell.computation, cell)
    cells = [cell for row in rows.values() for cell in sorted(row.values(), key=lambda cell: cell.seed)]
    return sorted(cells, key=lambda cell: cell.seed >= _FIRST_SEEDS)


def tasks_for(cells: list[Cell], data: Path, out: Path, updates: int | None) -> Iterator[Task]:
    """`updates` cuts every run short, as for a rehearsal."""
    _, suite = find_suite("main")
    memory_mb = round(1000 * (suite.resources.gpu_memory_gb or 0))
    targets: dict[str, Task] = {}
    for cell in (_cut_short(cell, updates) if updates else cell for cell in cells):
        common = [cell.recipe, f"--data={data}", f"--size={cell.size}", f"--variant={cell.variant}"]
        common += [f"--set={key}={json.dumps(value)}" for key, value in cell.overrides.items()]
        own = [f"--precision={cell.precision}", f"--stress={cell.stress!r}", f"--seed={cell.seed}"]
        own += ["--own-gpu", f"--gpu-memory={memory_mb}"]
        needs = None
        if cell.targets_key:
            if cell.targets_key not in targets:
                targets[cell.targets_key] = Task(
                    ["targets", *common], out / "targets" / cell.targets_key / TARGETS_FILE
                )
                yield targets[cell.targets_key]
            needs = targets[cell.targets_key]
            own.append(f"--targets={needs.result.parent}")
        yield Task(["train", *common, *own], out / "cells" / f"{cell.name}-{cell.key}" / RECORD_FILE, needs)


def _cut_short(cell: Cell, updates: int) -> Cell:
    short = {"updates": updates, "decoding.utterances": 2} | (
        {"labels.teacher.updates": updates} if cell.teacher else {}
    )
    return Cell.of(
        cell.recipe, cell.variant, cell.precision, cell.size, cell.stress, cell.seed, {**cell.overrides, **short}
    )
