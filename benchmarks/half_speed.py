"""The time of an update in emulated bf16 and fp16, as a ratio to fp32's. Run it with nothing else running."""

import argparse
from collections.abc import Callable
from pathlib import Path

import torch
from timing import median_seconds

from nanbench.bench.config.cell import Cell
from nanbench.bench.config.protocol import PRECISIONS
from nanbench.bench.corpora.store import Corpus
from nanbench.bench.data.batching import Examples, TrainingBatches
from nanbench.bench.data.units import Characters
from nanbench.bench.models.building import build_model, place_model
from nanbench.bench.models.system import Step, Task
from nanbench.bench.report.formats import markdown_table
from nanbench.bench.runtime import machine
from nanbench.bench.training.update import Updater

RECIPES = ("avec_ao", "avec_vo", "avec_av", "speech2c", "voicebox", "w2v2_conformer", "mirgan", "espnet_conformer")
CPU = torch.device("cpu")


def one_update(recipe: str, precision: str, corpus: Corpus) -> Callable[[], None]:
    """Of the recipe's own batch size, on whole clips. The scale is low, so that no update is skipped."""
    overrides = {"scaler.initial": 16} | ({"model.conditioned": False} if recipe == "voicebox" else {})
    cell, units = Cell.of(recipe, "fixed", precision, overrides=overrides), Characters(corpus.train.texts)
    model = place_model(cell, build_model(cell, Task(units.size)), CPU)
    examples = Examples(corpus.train, units, corpus.train, model.needs_video)
    batch, updater = TrainingBatches(examples, cell.config.batches, 0).batch(0, 1), Updater(cell, model, CPU)

    def update() -> None:
        assert updater.update([batch], Step(False, 1), 1e-5, 0).applied

    return update


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a prepared corpus with video")
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()
    torch.set_num_threads(1)
    machine.keep_freed_memory()
    corpus, lines = Corpus(options.data), [["recipe", "fp32, ms", "bf16 / fp32", "fp16 / fp32"]]
    for recipe in RECIPES:
        seconds = median_seconds({name: one_update(recipe, name, corpus) for name in PRECISIONS}, options.rounds)
        ratios = [f"{seconds[name] / seconds['fp32']:.2f}" for name in PRECISIONS[1:]]
        lines.append([recipe, f"{1000 * seconds['fp32']:.0f}", *ratios])
    print(f"{machine.hardware(CPU)}; {corpus.summary['corpus']}; the median of {options.rounds} rounds.\n")
    print(markdown_table(lines))


if __name__ == "__main__":
    main()
