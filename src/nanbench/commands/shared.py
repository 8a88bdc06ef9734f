"""What several subcommands have in common."""

import os
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Any


def add_recipe_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("recipe", metavar="RECIPE", help="see `nanbench list`")
    parser.add_argument("--data", type=Path, required=True, metavar="DIR", help="a prepared corpus")
    parser.add_argument("--out", type=Path, required=True, metavar="DIR")
    parser.add_argument("--variant", default="reported", metavar="V", help="default: reported")
    parser.add_argument("--size", default="tiny", metavar="S", help="default: tiny")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="override one setting")


def add_gpus_argument(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--gpus", type=int, default=0, metavar="N", help="as asked of a scheduler; above 0, refuse a CPU"
    )


def require_gpus(options: Namespace) -> None:
    if options.gpus > 0:
        from nanbench.bench.runtime.devices import require_gpu

        require_gpu()


def overrides(options: Namespace) -> dict[str, Any]:
    from nanbench.bench.config.settings import parse_assignment

    return dict(map(parse_assignment, options.set))


def usable_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def default_to_one_thread() -> None:
    """Uses one thread, as the workflow does.

    The count of threads changes the order of sums, and so the last bits of a run.
    """
    import torch

    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(1)
