"""One update of the `main` size, with its products in oneDNN and in torch's default library. Run it alone."""

import argparse
from collections.abc import Callable
from pathlib import Path
from unittest.mock import patch

import torch
from keeping import keep
from timing import first_updates, median_seconds

from nanbench.bench.config.run_spec import RunSpec
from nanbench.bench.corpora.store import Corpus
from nanbench.bench.data.targets import load_targets
from nanbench.bench.runtime import machine, products
from nanbench.bench.training.run import make_trainer

RECIPES = ("w2v2_conformer", "speech2c")
UPDATES = 10  # in a turn


def turn_of(spec: RunSpec, corpus: Corpus, *, onednn: bool) -> Callable[[], None]:
    """Returns what trains a model of its own on the same first batches, each time that it is called."""
    trainer = make_trainer(spec, load_targets(spec, corpus, corpus.folder), torch.device("cpu"))
    trainer.model.train()
    is_used = onednn and products._onednn_keeps_fp32()

    def turn() -> None:
        with patch.object(products, "_onednn_keeps_fp32", lambda: is_used):
            first_updates(trainer, UPDATES)

    return turn


def line_of(recipe: str, precision: str, corpus: Corpus, rounds: int) -> list[str]:
    spec = RunSpec.of(recipe, precision=precision, size="main", overrides={"batches.joined": 0})
    turns = {"default": turn_of(spec, corpus, onednn=False), "oneDNN": turn_of(spec, corpus, onednn=True)}
    before, after = (1000 * seconds / UPDATES for seconds in median_seconds(turns, rounds).values())
    return [recipe, precision, f"{before:.1f}", f"{after:.1f}", f"{before / after:.2f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a prepared corpus, such as GRID")
    parser.add_argument("--rounds", type=int, default=15)
    options = parser.parse_args()
    torch.set_num_threads(1)
    machine.keep_freed_memory()
    corpus = Corpus(options.data)
    lines = [["recipe", "precision", "default, ms", "oneDNN, ms", "speed"]]
    lines += [line_of(recipe, name, corpus, options.rounds) for recipe in RECIPES for name in ("fp32", "fp16")]
    keep(
        "main-update", lines, f"The median of {options.rounds} rounds, on {corpus.summary['corpus']}. fp16 is emulated."
    )


if __name__ == "__main__":
    main()
