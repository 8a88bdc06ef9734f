"""Our loop against ESPnet's trainer and the bare step, on one model and the same real batches. Run it alone.

Each contestant has a process of its own, since allocator settings are process-wide, and they take turns.
"""

import argparse
import contextlib
import multiprocessing
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from statistics import median

import torch
from keeping import keep
from timing import first_updates, median_seconds

from nanbench.bench.config.recipes import recipe_files
from nanbench.bench.config.run_spec import RunSpec
from nanbench.bench.config.schema import Batches
from nanbench.bench.corpora.clip import SAMPLE_RATE
from nanbench.bench.corpora.store import Corpus
from nanbench.bench.data.batching import TrainingBatches
from nanbench.bench.data.targets import load_targets
from nanbench.bench.models.system import Batch, Step
from nanbench.bench.runtime import machine
from nanbench.bench.runtime.products import fast_products
from nanbench.bench.training.loop import Trainer
from nanbench.bench.training.run import make_trainer

CPU = torch.device("cpu")
UPDATES = 10  # in a turn
Turn = Callable[[], object]


def trainer_on(data: Path, *, faster_kernels: bool) -> Trainer:
    overrides = {"batches.joined": 0, "model.faster_kernels": faster_kernels}
    spec, corpus = RunSpec.of("espnet_conformer", overrides=overrides), Corpus(data)
    trainer = make_trainer(spec, load_targets(spec, corpus, data), CPU)
    trainer.model.train()
    return trainer


def first_batches(trainer: Trainer) -> list[Batch]:
    return [trainer._batches.batch(number, 1) for number in range(UPDATES)]


def our_loop(data: Path, faster_kernels: bool = True) -> Turn:
    """The recipe's own run, batching and sampled updates included, except that each turn has the same batches."""
    machine.keep_freed_memory()
    return partial(first_updates, trainer_on(data, faster_kernels=faster_kernels), UPDATES)


def bare_step(data: Path) -> Turn:
    machine.keep_freed_memory()
    trainer = trainer_on(data, faster_kernels=True)
    batches, optimiser = first_batches(trainer), torch.optim.Adam(trainer.model.parameters(), 1e-5, fused=True)

    def turn() -> None:
        for batch in batches:
            with fast_products(CPU):
                next(trainer.model.losses(batch, Step(False, 1))).total.backward()
            optimiser.step()
            optimiser.zero_grad()

    return turn


def espnets_trainer(data: Path) -> Turn:
    """With its default options, on ready tensors: so it is charged nothing for loading."""
    trainer = trainer_on(data, faster_kernels=False)
    from espnet2.schedulers.warmup_lr import WarmupLR
    from espnet2.tasks.asr import ASRTask
    from espnet2.train.distributed_utils import DistributedOption
    from espnet2.train.reporter import Reporter

    model, options = (
        trainer.model.espnet,
        ASRTask.trainer.build_options(ASRTask.get_parser().parse_args(["--output_dir=."])),
    )
    optimiser = torch.optim.Adam(model.parameters(), 3e-3, weight_decay=1e-6)
    schedule, reporter = WarmupLR(optimiser), Reporter()
    names = {"speech": "sound", "speech_lengths": "samples", "text": "tokens", "text_lengths": "token_counts"}
    batches = [{theirs: batch[ours] for theirs, ours in names.items()} for batch in first_batches(trainer)]
    for batch in batches:
        batch["text"] = batch["text"].masked_fill(batch["text"] == 0, model.ignore_id)

    def turn() -> None:
        with reporter.observe("train", reporter.get_epoch() + 1) as epoch:
            fresh = [([""] * len(batch["text"]), dict(batch)) for batch in batches]
            arguments = (model, fresh, [optimiser], [schedule], None, epoch, None, options, DistributedOption())
            assert not ASRTask.trainer.train_one_epoch(*arguments)

    return turn


def serve(make: Callable[[Path], Turn], data: Path, pipe: Connection) -> None:
    torch.set_num_threads(1)
    turn = make(data)
    with contextlib.suppress(EOFError):
        while pipe.recv():
            turn()
            pipe.send(True)


def race(contestants: dict[str, Callable[[Path], Turn]], data: Path, rounds: int) -> dict[str, float]:
    context, pipes = multiprocessing.get_context("spawn"), {}
    for name, make in contestants.items():
        pipes[name], theirs = context.Pipe()
        context.Process(target=serve, args=(make, data, theirs), daemon=True).start()
        theirs.close()
    turns = {name: lambda pipe=pipe: (pipe.send(True), pipe.recv()) for name, pipe in pipes.items()}
    return median_seconds(turns, rounds, warm_up=2)


def padding(corpus: Corpus, settings: Batches, epochs: int = 5) -> float:
    spec, samples = RunSpec.of("avec_ao"), corpus.train.samples
    batches = TrainingBatches(load_targets(spec, corpus, corpus.folder).examples("train", video=False), settings, 0)
    number = seen = padded = 0
    while seen < epochs * len(samples):
        indices = batches.indices(number)
        number, seen, padded = number + 1, seen + len(indices), padded + len(indices) * samples[indices].max()
    return 100 * (1 - epochs * samples.sum() / padded)


def start_up(recipe: str, data: Path, scratch: Path) -> float:
    """From the command's start until the checkpoint of its first update is on disk. The targets are made before."""
    common = [recipe, "--data", str(data), "--set", "updates=50"]
    common += ["--set", "labels.teacher.updates=5"] if RunSpec.of(recipe).teacher else []
    nanbench = [sys.executable, "-m", "nanbench"]
    subprocess.run([*nanbench, "targets", *common, "--out", scratch], check=True, capture_output=True)
    times = []
    for out in (scratch / str(number) for number in range(3)):
        started = time.perf_counter()
        command = [*nanbench, "train", *common, "--targets", scratch, "--out", out, "--checkpoint-seconds", "0"]
        with subprocess.Popen(command) as process:
            while not any(out.glob("checkpoint-*.pt")):
                assert process.poll() is None
                time.sleep(0.01)
            times.append(time.perf_counter() - started)
            process.kill()
    return median(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a prepared corpus of varied lengths, such as LibriSpeech")
    parser.add_argument(
        "--start-up", type=Path, metavar="DATA", help="also time each recipe's start, on one with video"
    )
    parser.add_argument("--rounds", type=int, default=11)
    options = parser.parse_args()
    torch.set_num_threads(1)
    contestants = {
        "ESPnet's trainer": espnets_trainer,
        "our loop, without faster_kernels": partial(our_loop, faster_kernels=False),
        "our loop": our_loop,
        "the bare step": bare_step,
    }
    seconds, corpus = race(contestants, options.data, options.rounds), Corpus(options.data)
    trainer = trainer_on(options.data, faster_kernels=False)
    speech = sum(int(batch["samples"].sum()) for batch in first_batches(trainer)) / SAMPLE_RATE
    lines = [["", "seconds of speech per second", "over ESPnet's trainer", "of the bare step"]]
    for name, taken in seconds.items():
        ratios = f"{seconds["ESPnet's trainer"] / taken:.2f}", f"{seconds['the bare step'] / taken:.0%}"
        lines.append([name, f"{speech / taken:.0f}", *ratios])
    note = f"The median of {options.rounds} rounds, on {corpus.summary['corpus']}."
    for size in (trainer.spec.config.batches.seconds, 150):
        shares = [padding(corpus, Batches(seconds=size, order=order)) for order in ("bucketed", "shuffled")]
        note += " Padding in batches of {:g} s: {:.1f}% bucketed, {:.1f}% shuffled.".format(size, *shares)
    keep("loop", lines, note)
    if options.start_up:
        with tempfile.TemporaryDirectory() as scratch:
            times = {
                name: start_up(name, options.start_up, Path(scratch, name))
                for name in recipe_files()
                if name != "w2v2_finetune"
            }
        keep("start-up", [["recipe", "start-up, s"], *([name, f"{taken:.1f}"] for name, taken in times.items())])


if __name__ == "__main__":
    main()
