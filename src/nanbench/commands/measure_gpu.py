"""On a borrowed GPU: the checks, the published rows that read only sound, and every recipe's speed, in pieces."""

import time
from argparse import ArgumentParser, Namespace
from contextlib import closing
from pathlib import Path

from nanbench.bench.locks import writing_to
from nanbench.commands.shared import default_to_one_thread, usable_cores
from nanbench.errors import InputError

MORE_TO_DO = 75  # EX_TEMPFAIL
_REHEARSED_UPDATES = 10


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--data", type=Path, required=True, metavar="DIR", help="prepared GRID; it needs no video")
    parser.add_argument("--out", type=Path, required=True, metavar="DIR")
    parser.add_argument("--minutes", type=float, default=7, metavar="M", help="of this call; default: 7")
    parser.add_argument(
        "--training-minutes", type=float, default=15, metavar="M", help="in all, before the timings; default: 15"
    )
    parser.add_argument("--size", default="paper", metavar="S", help="of the timed models; default: paper")
    parser.add_argument("--seeds", type=int, default=5, metavar="N", help="at most, for each cell; default: 5")
    parser.add_argument("--seconds", type=float, default=6, metavar="S", help="for each comparison; default: 6")
    parser.add_argument("--cpu", action="store_true", help="rehearse it on the CPU, with very short runs")


def run(options: Namespace) -> int:
    until = time.monotonic() + 60 * options.minutes
    from nanbench.bench.corpora.store import Corpus
    from nanbench.bench.measuring.gpu_tour import Tour
    from nanbench.bench.measuring.published_rows import published_runs, tasks_for
    from nanbench.bench.runtime.devices import find_device, precisions_of
    from nanbench.bench.training.run import require_trainable

    device = find_device()
    if options.cpu and device.type != "cpu":
        raise InputError("--cpu needs an empty CUDA_VISIBLE_DEVICES.")
    if not options.cpu and device.type == "cpu":
        raise InputError("torch sees no GPU here. To rehearse, add --cpu --size tiny.")
    require_trainable(Corpus(options.data))
    default_to_one_thread()
    specs = published_runs(precisions_of(device), options.seeds)
    tasks = list(tasks_for(specs, options.data, options.out, _REHEARSED_UPDATES if options.cpu else None))
    tour = Tour(
        options.out, device, tasks, usable_cores(), 60 * options.training_minutes, options.size, options.seconds
    )
    with writing_to(options.out), closing(tour.steps(until)) as steps:
        for line in steps:
            print(line, flush=True)
            if time.monotonic() > until:
                break
    if not tour.is_done:
        print("This piece has had its time. The same command goes on. What has ended can be published at any point.")
        return MORE_TO_DO
    print(f"All is measured. In a checkout: python results/publish.py {options.out}")
    return 0
