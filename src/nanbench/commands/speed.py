"""Time a recipe's precisions and variants in turns, and write speed.json."""

import math
import os
from argparse import ArgumentParser, Namespace
from pathlib import Path

from nanbench.bench.locks import writing_to
from nanbench.commands.shared import add_gpus_argument, default_to_one_thread, overrides, require_gpus
from nanbench.errors import IN_WORKFLOW, InputError


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("recipe", metavar="RECIPE", help="see `nanbench list`")
    parser.add_argument("--data", type=Path, metavar="DIR", help="a prepared corpus; default: made-up batches")
    parser.add_argument("--out", type=Path, required=True, metavar="DIR")
    parser.add_argument("--size", metavar="S", help="default: paper on a GPU, tiny on a CPU")
    parser.add_argument("--variants", nargs="+", metavar="V", help="the first is the baseline; default: reported fixed")
    parser.add_argument("--precisions", nargs="+", default=[], metavar="P", help="default: all that the device has")
    parser.add_argument("--seconds", type=float, default=40, metavar="S", help="for each comparison; default: 40")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="override one setting")
    add_gpus_argument(parser)


def run(options: Namespace) -> None:
    from nanbench.bench.analysis.speed import SPEED_FILE, speed_tables
    from nanbench.bench.config.recipes import find_recipe
    from nanbench.bench.corpora.store import Corpus
    from nanbench.bench.measuring.speed import contestants, measure_speed
    from nanbench.bench.report.formats import plain_table
    from nanbench.bench.runtime.devices import find_device

    if not 0 <= options.seconds < math.inf:
        raise InputError("--seconds must be a number of 0 or more.")
    require_gpus(options)
    known = find_recipe(options.recipe)[1].variants
    variants = options.variants or [name for name in ("reported", "fixed") if name in known] or list(known)
    size = options.size or ("tiny" if find_device().type == "cpu" else "paper")
    specs = contestants(options.recipe, size, variants, options.precisions, overrides(options))
    corpus = Corpus(options.data) if options.data else None
    default_to_one_thread()
    with writing_to(options.out):
        *_, speed = measure_speed(specs, corpus, options.out / SPEED_FILE, options.seconds)
    if IN_WORKFLOW in os.environ:  # whose report has the table
        return
    for caption, lines in speed_tables([speed]):
        print(f"{caption}\n\n{plain_table(lines)}", end="")
