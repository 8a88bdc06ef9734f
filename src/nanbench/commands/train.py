"""Train and score one cell, and write its record.json."""

import math
import os
import sys
from argparse import ArgumentParser, Namespace
from contextlib import ExitStack
from pathlib import Path

from nanbench.commands.shared import (
    add_gpus_argument,
    add_recipe_arguments,
    default_to_one_thread,
    overrides,
    require_gpus,
    writing_to,
)
from nanbench.errors import InputError


def add_arguments(parser: ArgumentParser) -> None:
    add_recipe_arguments(parser)
    parser.add_argument("--precision", default="fp32", metavar="P", help="fp32 (the default), bf16 or fp16")
    parser.add_argument("--seed", type=int, default=0, metavar="N")
    parser.add_argument("--stress", type=float, default=1, metavar="X", help="multiplies the learning rate")
    parser.add_argument("--updates", type=int, metavar="N", help="the budget; a teacher's shrinks with it")
    parser.add_argument("--targets", type=Path, metavar="DIR", help="from `nanbench targets`; default: made here")
    parser.add_argument("--checkpoint-seconds", type=float, default=10, metavar="S", help="default: 10")
    parser.add_argument("--processes", type=int, default=1, metavar="N", help="start so many here, with torchrun")
    parser.add_argument("--workers", type=int, metavar="N", help="that make batches; default: 3 on a GPU, 0 on a CPU")
    add_gpus_argument(parser)
    parser.add_argument("--own-gpu", action="store_true", help="wait for a GPU that no other such run holds")


def run(options: Namespace) -> None:
    from nanbench.bench.config.cell import Cell
    from nanbench.bench.corpora.store import Corpus

    budget = {} if options.updates is None else {"updates": options.updates}
    axes = (options.variant, options.precision, options.size, options.stress, options.seed)
    cell = Cell.of(options.recipe, *axes, overrides(options) | budget)
    teacher = cell.teacher
    if teacher and not (options.targets or teacher.overrides) and (options.updates or math.inf) < cell.full_budget:
        # Whoever asks for a short run does not expect to wait for a full one first.
        budget["labels.teacher.updates"] = math.ceil(teacher.full_budget * options.updates / cell.full_budget)
        cell = Cell.of(options.recipe, *axes, overrides(options) | budget)
    if options.workers is not None and options.workers < 0:
        raise InputError("--workers cannot be negative.")
    corpus = Corpus(options.data)
    require_gpus(options)

    if options.processes > 1 and "LOCAL_RANK" not in os.environ:
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
        os.execv(
            sys.executable, [*torchrun, f"--nproc-per-node={options.processes}", "-m", "--", "nanbench", *options.argv]
        )

    from nanbench.bench.data.targets import load_targets
    from nanbench.bench.runtime.devices import own_gpu
    from nanbench.bench.runtime.ranks import Ranks
    from nanbench.bench.training.labelling import ensure_targets
    from nanbench.bench.training.run import require_trainable, run_cell

    require_trainable(corpus)
    ranks, folder = Ranks.of(cell.config), options.targets or options.out / "targets"
    default_to_one_thread()
    with ExitStack() as held:
        if options.own_gpu and ranks.size == 1:
            held.enter_context(own_gpu())
        if ranks.leads:
            held.enter_context(writing_to(options.out))
        if cell.targets_key and not options.targets:
            with writing_to(folder):  # the first rank to come makes them, however long that takes
                ensure_targets(cell, corpus, folder)
        record = run_cell(
            cell, load_targets(cell, corpus, folder), options.out, options.checkpoint_seconds, ranks, options.workers
        )
    if record is None:
        return
    wer = "" if record.wer is None else f", {'CER' if record.counts_characters else 'WER'} {record.wer:.1f}%"
    reason = f": {record.reason}" if record.reason else ""
    print(f"{cell.name} {record.outcome} after {record.updates} updates{wer}{reason}")
