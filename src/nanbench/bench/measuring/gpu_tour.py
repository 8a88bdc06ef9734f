"""All that a borrowed GPU should measure, the most valuable first, in steps that are each kept."""

from collections.abc import Iterator
from pathlib import Path

import torch

from nanbench.bench.analysis.speed import SPEED_FILE, Speed
from nanbench.bench.config.cell import Cell
from nanbench.bench.corpora.store import Corpus
from nanbench.bench.data.targets import load_targets
from nanbench.bench.measuring.gpu_checks import checks, runnable_recipes
from nanbench.bench.measuring.speed import contestants, measure_speed
from nanbench.bench.records import RECORD_FILE
from nanbench.bench.report.gpu_checks import CHECKS_FILE, GpuChecks
from nanbench.bench.runtime import devices, machine
from nanbench.bench.training.run import run_cell
from nanbench.errors import InputError

# As the reference suite runs AVEC for stability.
_AVEC = {"updates": 60, "batches.seconds": 12, "batches.joined": 0, "decoding.babble_db": [], "decoding.utterances": 20}


def tour(corpus: Corpus, out: Path, device: torch.device, size: str, seeds: int, seconds: float) -> Iterator[str]:
    """Takes the steps that `out` lacks, and yields a line after each, so that the caller may stop between any two."""
    if not (out / CHECKS_FILE).exists():
        found = GpuChecks(checks=list(checks(device)), hardware=machine.hardware(device), versions=machine.versions())
        found.write(out / CHECKS_FILE)
        yield str(found)
    if (before := GpuChecks.read(out / CHECKS_FILE).hardware) != machine.hardware(device):
        raise InputError(f"{out}: was begun on {before}. Choose another --out.")

    others = [("reported", precision) for precision in devices.precisions_of(device)]
    for variant, precision in [*others, ("fixed", "fp16")]:
        for cell in (Cell.of("avec_ao", variant, precision, seed=seed, overrides=_AVEC) for seed in range(seeds)):
            if not (out / "cells" / cell.name / RECORD_FILE).exists():
                record = run_cell(cell, load_targets(cell, corpus, out), out / "cells" / cell.name)
                yield f"{cell.name} {record and record.outcome}"

    for recipe in runnable_recipes():
        cells, path = contestants(recipe, size, ("reported", "fixed"), (), {}), out / "speed" / recipe / SPEED_FILE
        refusal = path.with_name("not-timed.txt")
        if refusal.exists() or (path.exists() and len(Speed.read(path).timings) == len(cells)):
            continue
        try:
            yield from ("  ".join(list(speed.lines())[-1]) for speed in measure_speed(cells, None, path, seconds))
        except InputError as error:  # one model that does not fit must not cost the others their turn
            refusal.parent.mkdir(parents=True, exist_ok=True)
            refusal.write_text(f"{error}\n")
            yield f"{recipe}: not timed. {error}"
