"""On a borrowed GPU: the checks, AVEC's failure with its fix, and every recipe's speed, in pieces."""

import time
from argparse import ArgumentParser, Namespace
from pathlib import Path

from nanbench.commands.shared import default_to_one_thread, writing_to
from nanbench.errors import InputError

MORE_TO_DO = 75  # EX_TEMPFAIL


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--data", type=Path, required=True, metavar="DIR", help="a prepared corpus; it needs no video")
    parser.add_argument("--out", type=Path, required=True, metavar="DIR")
    parser.add_argument("--minutes", type=float, default=7, metavar="M", help="begin no step after so many; default: 7")
    parser.add_argument("--size", default="paper", metavar="S", help="of the timed models; default: paper")
    parser.add_argument("--seeds", type=int, default=4, metavar="N", help="of AVEC's runs; default: 4")
    parser.add_argument("--seconds", type=float, default=6, metavar="S", help="for each comparison; default: 6")
    parser.add_argument("--cpu", action="store_true", help="rehearse it with the CPU in the GPU's place")


def run(options: Namespace) -> int:
    until = time.monotonic() + 60 * options.minutes
    from nanbench.bench.corpora.store import Corpus
    from nanbench.bench.measuring.gpu_tour import tour
    from nanbench.bench.runtime.devices import find_device
    from nanbench.bench.training.run import require_trainable

    if ((device := find_device()).type == "cpu") != options.cpu:
        raise InputError(
            "--cpu needs an empty CUDA_VISIBLE_DEVICES."
            if options.cpu
            else "torch sees no GPU here. To rehearse, add --cpu --size tiny."
        )
    require_trainable(corpus := Corpus(options.data))
    default_to_one_thread()
    with writing_to(options.out):
        for line in tour(corpus, options.out, device, options.size, options.seeds, options.seconds):
            print(line, flush=True)
            if time.monotonic() > until:
                print("This piece has had its time. The same command goes on.")
                return MORE_TO_DO
    print(f"All is measured. In a checkout: python results/publish.py {options.out}")
    return 0
