"""How true each remedy's gradient is where a ramp is forked, shortly before its attention scores overflow."""

import argparse
import sys
import tempfile
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from statistics import median

import torch
from keeping import keep

from nanbench.bench.config.cell import Cell
from nanbench.bench.config.forking import is_worth_forking
from nanbench.bench.corpora.store import Corpus
from nanbench.bench.data.batching import TrainingBatches
from nanbench.bench.data.targets import Targets, load_targets
from nanbench.bench.models.system import Batch, Step, System
from nanbench.bench.records import RECORD_FILE
from nanbench.bench.report.grouping import grouped
from nanbench.bench.report.words import recipe_title
from nanbench.bench.training.forks import Origin
from nanbench.bench.training.labelling import ensure_targets
from nanbench.bench.training.run import make_trainer
from nanbench.diagnosis.gradients import Gradient, cosine, gradient_of
from nanbench.diagnosis.reruns import Rerun
from nanbench.errors import InputError
from nanbench.precision.scaling import LossScaler

BATCHES, ASTRAY = 16, 0.9
SCALING = {"speech2c": "wavlm", "w2v2_conformer": "scale_first"}


def arms(recipe: str) -> dict[str, tuple[str, str]]:
    """All compute one function. The first differs from the reference only by fp32's own round-off."""
    return {
        "fp32, with centred keys": ("centred_keys", "fp32"),
        "fp16, with scores in fp32": ("fixed", "fp16"),
        "fp16, with the query scaled": (SCALING[recipe], "fp16"),
        "bf16": ("reported", "bf16"),
    }


def failed_ramps(cells: Path) -> list[Origin]:
    paths = [path for recipe in SCALING for path in cells.glob(f"{recipe}/reported-fp16-*/{RECORD_FILE}")]
    ramps = [origin for origin in map(Origin.read, paths) if origin.record.is_ramp and is_worth_forking(origin.record)]
    if not ramps:
        raise InputError(f"{cells}: has no ramp of {' or '.join(SCALING)} that learned and then failed in fp16.")
    return sorted(ramps, key=lambda origin: (origin.record.recipe, origin.record.seed))


def gradients(origin: Origin, targets: Targets, variant: str, precision: str) -> list[Gradient]:
    """Of the same batches under every arm."""
    ramp = origin.record
    cell = origin.fork(Cell.of(ramp.recipe, variant, "fp32", ramp.size, ramp.stress, ramp.seed, origin.inherited({})))
    trainer, state = make_trainer(cell, targets, torch.device("cpu")), origin.state(cell, targets.corpus)
    trainer.start_from(state)
    step = Step(False, trainer.history.updates / cell.config.updates)
    batches = TrainingBatches(trainer.examples, cell.config.batches, ramp.seed)

    def loss(model: System, batch: Batch) -> torch.Tensor:
        return next(model.losses(batch, step)).total

    scale = LossScaler(**state["scaler"]).scale if precision == "fp16" else 1
    rerun = Rerun(trainer.model.train(), loss, None, precision, scale, cell.config.half == "whole-model")
    found = []
    for number in range(BATCHES):
        torch.manual_seed(number)
        if (gradient := gradient_of([replace(rerun, batch=batches.batch(number, step.progress))])) is None:
            raise InputError(f"{origin.folder}: {variant} in {precision} is not finite where it is forked.")
        found.append(gradient)
    return found


def measure(corpus: Corpus, ramps: list[Origin]) -> dict[str, list[float]]:
    cosines = defaultdict(list)
    for origin in ramps:
        with tempfile.TemporaryDirectory() as folder:
            cell = Cell.recorded(origin.record, origin.folder)
            targets = load_targets(cell, corpus, ensure_targets(cell, corpus, Path(folder)))
            true = gradients(origin, targets, "reported", "fp32")
            for name, arm in arms(cell.recipe).items():
                cosines[name] += map(cosine, gradients(origin, targets, *arm), true)
    return cosines


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the prepared corpus")
    parser.add_argument("cells", type=Path, help="a folder of recipes' cells, with their checkpoints")
    options = parser.parse_args()
    try:
        corpus, ramps = Corpus(options.data), failed_ramps(options.cells)
        cosines = measure(corpus, ramps)
    except InputError as error:
        sys.exit(f"nanbench: {error}")
    lines = [["cosine with fp32's gradient", "median", "lowest", f"batches under {ASTRAY}"]]
    for name, some in cosines.items():
        astray = sum(each < ASTRAY for each in some)
        lines.append([name, f"{median(some):.4f}", f"{min(some):.4f}", f"{astray} of {len(some)}"])
    sources = "; ".join(
        f"{recipe_title(recipe)} at size {size}, seeds {', '.join(str(run.seed) for run in runs)}"
        for (recipe, size), runs in grouped((each.record for each in ramps), lambda run: (run.recipe, run.size)).items()
    )
    note = f"{BATCHES} batches of {corpus.summary['corpus']} for each ramp: {sources}. Half precision is emulated."
    keep("ramp-fidelity", lines, note)


if __name__ == "__main__":
    main()
