"""Train and score one run, and write its record.json."""

import math
import os
import sys
from argparse import ArgumentParser, Namespace
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nanbench.bench.locks import writing_to
from nanbench.commands.shared import (
    add_gpus_argument,
    add_recipe_arguments,
    default_to_one_thread,
    overrides,
    require_gpus,
)
from nanbench.errors import InputError

if TYPE_CHECKING:
    from nanbench.bench.config.run_spec import RunSpec
    from nanbench.bench.records import Record
    from nanbench.bench.training.forks import Origin

_AXES = {"variant": "reported", "precision": "fp32", "size": "tiny", "stress": 1, "seed": 0}


def add_arguments(parser: ArgumentParser) -> None:
    add_recipe_arguments(parser)
    parser.add_argument("--precision", metavar="P", help="fp32 (the default), bf16, fp16 or bf16-true")
    parser.add_argument("--seed", type=int, metavar="N")
    parser.add_argument("--stress", type=float, metavar="X", help="multiplies the learning rate")
    parser.add_argument("--updates", type=int, metavar="N", help="the budget; a teacher's shrinks with it")
    parser.add_argument(
        "--from", dest="origin", type=Path, metavar="RUN", help="fork that run's folder; what is not given is its own"
    )
    parser.add_argument("--at", type=int, metavar="UPDATE", help="of a checkpoint that it kept; default: near its end")
    parser.add_argument(
        "--pretrained", type=Path, metavar="RUN", help="a run with this same pre-training, to go on from"
    )
    parser.add_argument("--keep-stale", action="store_true", help="go on although your own Python has changed")
    parser.add_argument("--targets", type=Path, metavar="DIR", help="from `nanbench targets`; default: made here")
    parser.add_argument("--checkpoint-seconds", type=float, default=10, metavar="S", help="default: 10")
    parser.add_argument("--processes", type=int, default=1, metavar="N", help="start so many here, with torchrun")
    parser.add_argument("--workers", type=int, metavar="N", help="that make batches; default: 3 on a GPU, 0 on a CPU")
    add_gpus_argument(parser)
    parser.add_argument("--own-gpu", action="store_true", help="wait for a GPU that no other such run holds")
    parser.add_argument(
        "--gpu-memory", type=int, default=0, metavar="MB", help="with --own-gpu, hold only so much, and share the card"
    )
    parser.set_defaults(**dict.fromkeys(_AXES))


def _spec(options: Namespace, origin: "Origin | None") -> "RunSpec":
    from nanbench.bench.config.run_spec import RunSpec

    usual: dict[str, Any] = {name: getattr(origin.record, name) for name in _AXES} if origin else _AXES
    axes = {name: usual[name] if getattr(options, name) is None else getattr(options, name) for name in _AXES}
    settings = overrides(options) | ({} if options.updates is None else {"updates": options.updates})
    if origin:
        origin.require_recipe(options.recipe)
        return origin.fork(RunSpec.of(options.recipe, **axes, overrides=origin.inherited(settings)), options.at)
    spec = RunSpec.of(options.recipe, **axes, overrides=settings)
    teacher = spec.teacher
    if teacher and not (options.targets or teacher.overrides) and (options.updates or math.inf) < spec.full_budget:
        # Whoever asks for a short run does not expect to wait for a full one first.
        settings["labels.teacher.updates"] = math.ceil(teacher.full_budget * options.updates / spec.full_budget)
        return RunSpec.of(options.recipe, **axes, overrides=settings)
    return spec


def _origin(options: Namespace) -> "Origin | None":
    if options.origin is None:
        if options.at is not None:
            raise InputError("--at needs --from, which names the run to go on from.")
        return None
    from nanbench.bench.training.forks import Origin

    origin = Origin.read(options.origin)
    if origin.folder.resolve() == options.out.resolve():
        raise InputError(f"{options.out}: holds the parent itself, which would be overwritten. Choose another --out.")
    return origin


def run(options: Namespace) -> None:
    from nanbench.bench.corpora.store import Corpus

    origin = _origin(options)
    spec = _spec(options, origin)
    if (options.workers or 0) < 0 or options.gpu_memory < 0:
        raise InputError("--workers and --gpu-memory cannot be negative.")
    if options.workers is None and options.gpu_memory and not options.gpus:
        options.workers = 0  # such a run has one core, so that many fit beside it
    corpus = Corpus(options.data)
    require_gpus(options)

    if options.processes > 1 and "LOCAL_RANK" not in os.environ:
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
        os.execv(
            sys.executable, [*torchrun, f"--nproc-per-node={options.processes}", "-m", "--", "nanbench", *options.argv]
        )

    from nanbench.bench.claims import accept_code, has_other_code
    from nanbench.bench.data.targets import load_targets
    from nanbench.bench.runtime.cards import gpu_share
    from nanbench.bench.runtime.ranks import Ranks
    from nanbench.bench.training.folder import claim_folder
    from nanbench.bench.training.labelling import ensure_targets
    from nanbench.bench.training.run import require_trainable, train_and_score

    require_trainable(corpus)
    ranks = Ranks.of(spec.config)
    folder = options.targets or options.out / "targets"
    if origin and spec.targets_key and not options.targets:
        folder = origin.targets_for(spec) or folder
    default_to_one_thread()
    with ExitStack() as held:
        if options.own_gpu and ranks.size == 1:
            held.enter_context(gpu_share(options.gpu_memory))
        if ranks.leads:
            held.enter_context(writing_to(options.out))
        if options.keep_stale and has_other_code(options.out, spec):
            accept_code(options.out, spec)
        ended = claim_folder(spec, corpus, options.out, ranks)
        if ended:
            if ranks.leads:
                print(f"{_ending(spec, ended)} (it had ended already)")
            return
        if spec.targets_key and not options.targets:
            with writing_to(folder):  # the first rank to come makes them, however long that takes
                ensure_targets(spec, corpus, folder)
        targets = load_targets(spec, corpus, folder)
        record = train_and_score(
            spec, targets, options.out, options.checkpoint_seconds, ranks, options.workers, origin, options.pretrained
        )
    if record:
        print(_ending(spec, record))


def _ending(spec: "RunSpec", record: "Record") -> str:
    unit = "CER" if record.counts_characters else "WER"
    wer = "" if record.wer is None else f", {unit} {record.wer:.1f}%"
    reason = f": {record.reason}" if record.reason else ""
    fork = f" from update {spec.parent.update}" if spec.parent else ""
    learned = "" if record.learned or record.outcome != "finished" else ", with a high held-out loss"
    return f"{spec.name}{fork} {record.outcome} after {record.updates} updates{wer}{learned}{reason}"
