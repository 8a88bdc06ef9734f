"""Count one update's peak memory on fake CUDA tensors, with no GPU, and write memory.json."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from nanbench.bench.locks import writing_to
from nanbench.commands.shared import default_to_one_thread, overrides


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("recipe", metavar="RECIPE", help="see `nanbench list`")
    parser.add_argument("--out", type=Path, required=True, metavar="DIR")
    parser.add_argument("--size", default="paper", metavar="S", help="default: paper")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="override one setting")


def run(options: Namespace) -> None:
    from nanbench.bench.analysis.memory import MEMORY_FILE
    from nanbench.bench.measuring.memory import count_memory
    from nanbench.bench.report.formats import plain_table

    default_to_one_thread()
    with writing_to(options.out):
        memory = count_memory(options.recipe, options.size, overrides(options))
        memory.write(options.out / MEMORY_FILE)
    lines = [[each.variant, each.precision, f"{each.peak_memory_gb:.2f}"] for each in memory.footprints]
    print(plain_table([["variant", "precision", "peak GB"], *lines]))
    print(f"At size {memory.check.size} on this CPU, the count is {memory.check.ratio:.2f} times a real update's peak.")
