"""Make the subword units and frame labels that a recipe needs, once for all its runs."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from nanbench.bench.locks import writing_to
from nanbench.commands.shared import (
    add_gpus_argument,
    add_recipe_arguments,
    default_to_one_thread,
    overrides,
    require_gpus,
)


def add_arguments(parser: ArgumentParser) -> None:
    add_recipe_arguments(parser)
    add_gpus_argument(parser)
    parser.add_argument("--teacher", type=Path, metavar="DIR", help="the teacher's finished run; default: trained here")


def run(options: Namespace) -> None:
    from nanbench.bench.config.run_spec import RunSpec
    from nanbench.bench.corpora.store import Corpus
    from nanbench.bench.training.labelling import ensure_targets
    from nanbench.bench.training.run import require_trainable

    spec = RunSpec.of(options.recipe, options.variant, size=options.size, overrides=overrides(options))
    corpus = Corpus(options.data)
    if spec.targets_key is None:
        print(f"{spec.recipe} needs no units or labels at this size.")
        return
    require_trainable(corpus)
    require_gpus(options)
    default_to_one_thread()
    with writing_to(options.out):
        ensure_targets(spec, corpus, options.out, options.teacher)
