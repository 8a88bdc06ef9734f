"""Timing a recipe's precisions and variants, each in turns with one baseline, on the same batches.

A machine's speed wanders by more than most fixes cost, so the two sides alternate at every update. Two copies of one
model also differ by a few percent, with where they lie in memory, so each block makes both afresh. The interval is
over the blocks.
"""

import copy
import gc
import os
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from statistics import median

import torch

from nanbench.bench.config.cell import Cell
from nanbench.bench.config.schema import Batches
from nanbench.bench.corpora.clip import SAMPLE_RATE
from nanbench.bench.corpora.store import Corpus
from nanbench.bench.data.batching import Examples, TrainingBatches
from nanbench.bench.data.loading import on_device
from nanbench.bench.data.made_up import MADE_UP_TASK, noise_batch
from nanbench.bench.data.units import Characters
from nanbench.bench.models.building import build_model, place_model
from nanbench.bench.models.system import Batch, Step, System, Task
from nanbench.bench.progress import progress
from nanbench.bench.report.speed import Speed, Timing
from nanbench.bench.runtime import devices, machine
from nanbench.bench.training.update import Updater
from nanbench.errors import InputError

BLOCKS = 12
_BATCHES = 2
_CLIP_SAMPLES, _CLIP_TOKENS = 127_648, 40  # 8 s, a length at which AVEC as reported stays finite and so can be timed
_RATE = 1e-7  # so that the weights, and with them the work, stay as they are


@dataclass(frozen=True)
class _Side:
    cell: Cell
    model: System  # in fp32 on the CPU, to be copied
    batches: list[Batch]


class _Runner:
    def __init__(self, side: _Side, step: Step, device: torch.device) -> None:
        self._updater = Updater(side.cell, place_model(side.cell, copy.deepcopy(side.model), device).train(), device)
        self._updater.scaler.level = 1  # low enough that no healthy update is skipped
        self._step, self._batches = step, [on_device(batch, device) for batch in side.batches]
        self.finite = True

    def seconds(self, turn: int) -> float:
        """Per second of speech. An update ends by waiting for the device."""
        batch = self._batches[turn % len(self._batches)]
        speech, started = int(batch["samples"].sum()) / SAMPLE_RATE, time.perf_counter()
        self.finite &= self._updater.update([batch], self._step, _RATE, turn).failure is None
        self._updater.scaler.level = 1
        return (time.perf_counter() - started) / speech


def _peak_memory_mb(run: Callable[[], object], device: torch.device) -> float:
    """Of torch's tensors, over what was held before."""
    gc.collect()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        run()
        return (torch.cuda.max_memory_allocated(device) - before) / 2**20
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler announces itself
    with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profile:
        run()
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    return max(accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns()))) / 2**20


def _against(baseline: _Side, side: _Side, step: Step, device: torch.device, seconds: float) -> Timing:
    def two_updates() -> list[float]:
        return list(map(_Runner(side, step, device).seconds, range(_BATCHES)))

    memory, other_work = _peak_memory_mb(two_updates, device), machine.OtherWork()
    ratios, costs, finite = [], [], True
    with progress(f"{side.cell.recipe} {side.cell.variant} in {side.cell.precision}", BLOCKS) as show:
        for block in range(BLOCKS):
            order = 1 if block % 2 else -1
            theirs, ours = [_Runner(each, step, device) for each in (baseline, side)[::order]][::order]
            for runner in (theirs, ours):
                runner.seconds(0)  # which allocates, and picks kernels
            pairs, until = list[tuple[float, float]](), time.monotonic() + seconds / BLOCKS
            while len(pairs) % 2 or not pairs or time.monotonic() < until:
                turn, order = len(pairs) // 2, -order
                taken = {runner: runner.seconds(turn) for runner in (theirs, ours)[::order]}
                pairs.append((taken[theirs], taken[ours]))
            ratios.append(median(base / own for base, own in pairs))
            costs += [own for _, own in pairs]
            finite &= ours.finite and theirs.finite
            del theirs, ours, runner, taken
            show(block + 1, "blocks")
    return Timing(
        variant=side.cell.variant,
        precision=side.cell.precision,
        emulated=device.type == "cpu" and side.cell.precision != "fp32",
        finite=finite,
        audio_seconds_per_second=1 / median(costs),
        peak_memory_mb=memory,
        ratios=ratios,
        other_busy_cores=other_work.cores(other_work.own_seconds()),
    )


def _side(cell: Cell, corpus: Corpus | None) -> _Side:
    """Frame labels are random, and the units are letters, in a vocabulary of the recipe's own size."""
    config = cell.config
    settings: Batches = (config.pretraining or config).batches
    units = Characters(corpus.train.texts if corpus else [])
    vocabulary = units.size if config.units.kind == "characters" else max(units.size, config.units.size)
    model = build_model(cell, Task(vocabulary, MADE_UP_TASK.labels))
    if corpus is None:
        length = min(_CLIP_SAMPLES, int((settings.crop or settings.seconds) * SAMPLE_RATE))
        lengths = [length] * max(1, int(settings.seconds * SAMPLE_RATE / length))
        tokens = max(1, _CLIP_TOKENS * length // _CLIP_SAMPLES)
        return _Side(cell, model, [noise_batch(*lengths, tokens=tokens, seed=seed) for seed in range(_BATCHES)])
    if model.needs_video and not corpus.summary["video"]:
        raise InputError(
            f"{corpus.folder}: has no video, which {cell.recipe} needs. Leave --data out for made-up batches."
        )
    source = TrainingBatches(Examples(corpus.train, units, corpus.train, model.needs_video), settings, 0)
    batches = [source.batch(number, 1) for number in range(_BATCHES)]
    labels = [noise_batch(*batch["samples"].tolist(), tokens=1, seed=0)["labels"] for batch in batches]
    return _Side(cell, model, [batch | {"labels": some} for batch, some in zip(batches, labels, strict=True)])


def measure_speed(cells: Sequence[Cell], corpus: Corpus | None, path: Path, seconds: float) -> Iterator[Speed]:
    """The first cell is the baseline. `path` is whole after each comparison, and a later call goes on from it."""
    device, config = devices.find_device(), cells[0].config
    machine.keep_freed_memory()
    step, baseline = Step(config.pretraining is not None, 0.9), _side(cells[0], corpus)
    speed = Speed(
        recipe=cells[0].recipe,
        size=cells[0].size,
        overrides=dict(cells[0].overrides),
        corpus=corpus.summary["corpus"] if corpus else None,
        stage="pre-training" if step.pretraining else "training",
        batch_seconds=round(int(baseline.batches[0]["samples"].sum()) / SAMPLE_RATE, 2),
        hardware=machine.hardware(device),
        gpu=devices.set_gpu_arithmetic(config.gpu, device),
        timings=[],
        versions=machine.versions(),
        commit=machine.commit(),
    )
    if path.exists():
        stored = Speed.read(path)
        done = [(timing.variant, timing.precision) for timing in stored.timings]
        is_start = done == [(cell.variant, cell.precision) for cell in cells[: len(done)]] and len(done) < len(cells)
        speed = stored if is_start and stored.model_copy(update={"timings": []}) == speed else speed
    for cell in cells[len(speed.timings) :]:
        with devices.enough_memory(
            'Two copies of the model must fit. Lower "batches.seconds", or choose a smaller --size.'
        ):
            timing = _against(baseline, baseline if cell is cells[0] else _side(cell, corpus), step, device, seconds)
        speed = speed.model_copy(update={"timings": [*speed.timings, timing]})
        speed.write(path)
        yield speed


def contestants(
    recipe: str, size: str, variants: Sequence[str], precisions: Sequence[str], overrides: dict[str, object]
) -> list[Cell]:
    """Every variant in every precision. Unless told, a CPU times only fp32, as its half precision is emulated."""
    device = devices.find_device()
    precisions = precisions or (("fp32",) if device.type == "cpu" else devices.precisions_of(device))
    return [
        Cell.of(recipe, variant, precision, size, overrides=overrides)
        for precision in precisions
        for variant in variants
    ]
