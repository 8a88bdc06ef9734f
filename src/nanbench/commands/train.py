"""Train and score one cell, and write its record.json."""

import math
from argparse import ArgumentParser, Namespace
from pathlib import Path

from nanbench.commands.shared import add_recipe_arguments, default_to_one_thread, overrides, writing_to


def add_arguments(parser: ArgumentParser) -> None:
    add_recipe_arguments(parser)
    parser.add_argument("--precision", default="fp32", metavar="P", help="fp32 (the default), bf16 or fp16")
    parser.add_argument("--seed", type=int, default=0, metavar="N")
    parser.add_argument("--stress", type=float, default=1, metavar="X", help="multiplies the learning rate")
    parser.add_argument("--updates", type=int, metavar="N", help="the budget; a teacher's shrinks with it")
    parser.add_argument("--targets", type=Path, metavar="DIR", help="from `nanbench targets`; default: made here")
    parser.add_argument("--checkpoint-seconds", type=float, default=10, metavar="S", help="default: 10")


def run(options: Namespace) -> None:
    from nanbench.configuration.cell import Cell
    from nanbench.corpora.store import Corpus

    budget = {} if options.updates is None else {"updates": options.updates}
    axes = (options.variant, options.precision, options.size, options.stress, options.seed)
    cell = Cell.of(options.recipe, *axes, overrides(options) | budget)
    teacher = cell.teacher
    if teacher and not (options.targets or teacher.overrides) and (options.updates or math.inf) < cell.full_budget:
        # Whoever asks for a short run does not expect to wait for a full one first.
        budget["labels.teacher.updates"] = math.ceil(teacher.full_budget * options.updates / cell.full_budget)
        cell = Cell.of(options.recipe, *axes, overrides(options) | budget)
    corpus = Corpus(options.data)

    from nanbench.training.labelling import ensure_targets
    from nanbench.training.run import require_runnable, run_cell
    from nanbench.training.targets import load_targets

    require_runnable(cell, corpus)
    default_to_one_thread()
    with writing_to(options.out):
        folder = options.targets or ensure_targets(cell, corpus, options.out / "targets")
        record = run_cell(cell, load_targets(cell, corpus, folder), options.out, options.checkpoint_seconds)
    wer = "" if record["wer"] is None else f", WER {record['wer']:.1f}%"
    reason = f": {record['reason']}" if record["reason"] else ""
    print(f"{cell.name} {record['outcome']} after {record['updates']} updates{wer}{reason}")
