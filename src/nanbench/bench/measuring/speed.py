"""Timing a recipe's precisions and variants, each in turns with one baseline, on the same batches.

A machine's speed wanders by more than most fixes cost, so the two sides alternate at every update. Two copies of one
model also differ by a few percent, with where they lie in memory, so each block makes both afresh. The interval is
over the blocks.
"""

import copy
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import median

import torch

from nanbench.bench.analysis.speed import Speed, Timing
from nanbench.bench.config.protocol import PRECISIONS, TF32
from nanbench.bench.config.run_spec import RunSpec
from nanbench.bench.corpora.clip import SAMPLE_RATE
from nanbench.bench.corpora.store import Corpus
from nanbench.bench.data.loading import on_device
from nanbench.bench.measuring.memory import measured_peak_bytes
from nanbench.bench.measuring.samples import Sample, sample_of
from nanbench.bench.models.building import place_model
from nanbench.bench.models.system import Step
from nanbench.bench.progress import progress
from nanbench.bench.runtime import devices, machine
from nanbench.bench.training.update import Updater

BLOCKS = 12
_FEWEST_BLOCKS = 3
_RATE = 1e-7  # so that the weights, and with them the work, stay as they are


class _Runner:
    """This holds one side of a timing: a copy of the model, with its own optimizer."""

    def __init__(self, side: Sample, step: Step, device: torch.device) -> None:
        model = place_model(side.spec, copy.deepcopy(side.model), device).train()
        self._updater = Updater(side.spec, model, device, emulated=False)
        self._step = step
        self._batches = [on_device(batch, device) for batch in side.batches]
        self.finite = True

    def _reset_loss_scale(self) -> None:
        """A scale of 1 skips no healthy update. The scale must also stay above its floor, where no step is taken."""
        scaler = self._updater.scaler
        scaler.level = max(1, 4 * scaler.floor)

    def seconds(self, turn: int) -> float:
        """Times one update, for each second of speech."""
        devices.set_gpu_arithmetic(self._updater.spec.config.gpu, self._updater.device)
        batch = self._batches[turn % len(self._batches)]
        speech = int(batch["samples"].sum()) / SAMPLE_RATE
        self._reset_loss_scale()
        started = time.perf_counter()
        self.finite &= self._updater.update([batch], self._step, _RATE, turn).failure is None
        devices.wait_for(self._updater.device)  # a remedy may have queued work after the update's own wait
        return (time.perf_counter() - started) / speech


def _timed_precision(spec: RunSpec) -> str:
    if spec.precision == "fp32" and spec.config.gpu.tf32:
        return TF32
    return spec.precision


def _against(baseline: Sample, side: Sample, step: Step, device: torch.device, seconds: float) -> Timing:
    def two_updates() -> list[float]:
        return list(map(_Runner(side, step, device).seconds, range(len(side.batches))))

    memory = measured_peak_bytes(two_updates, device) / 2**20
    other_work = machine.OtherWork()
    ratios = []
    costs = []
    finite = True
    ending = time.monotonic() + 2 * seconds
    with progress(f"{side.spec.recipe} {side.spec.variant} in {_timed_precision(side.spec)}", BLOCKS) as show:
        for block in range(BLOCKS):
            order = 1 if block % 2 else -1
            theirs, ours = [_Runner(each, step, device) for each in (baseline, side)[::order]][::order]
            for runner in (theirs, ours):
                runner.seconds(0)  # which allocates, and picks kernels
            pairs: list[tuple[float, float]] = []
            until = time.monotonic() + seconds / BLOCKS
            while len(pairs) % 2 or not pairs or time.monotonic() < until:
                turn = len(pairs) // 2
                order = -order
                taken = {runner: runner.seconds(turn) for runner in (theirs, ours)[::order]}
                pairs.append((taken[theirs], taken[ours]))
            ratios.append(median(base / own for base, own in pairs))
            costs += [own for _, own in pairs]
            finite &= ours.finite and theirs.finite
            del theirs, ours, runner, taken
            show(block + 1, "blocks")
            if block + 1 >= _FEWEST_BLOCKS and time.monotonic() > ending:  # these updates are too slow for all
                break
    return Timing(
        variant=side.spec.variant,
        precision=_timed_precision(side.spec),
        emulated=False,
        native=devices.has_arithmetic(device, side.spec.number_format),
        finite=finite,
        audio_seconds_per_second=1 / median(costs),
        peak_memory_mb=memory,
        ratios=ratios,
        other_busy_cores=other_work.cores(other_work.own_seconds()),
    )


def measure_speed(specs: Sequence[RunSpec], corpus: Corpus | None, path: Path, seconds: float) -> Iterator[Speed]:
    """The first run is the baseline. `path` is whole after each comparison, and a later call goes on from it."""
    device = devices.find_device()
    config = specs[0].config
    machine.keep_freed_memory()
    step = Step(config.pretraining is not None, 0.9)
    baseline = sample_of(specs[0], corpus)
    speed = Speed(
        recipe=specs[0].recipe,
        size=specs[0].size,
        overrides=dict(specs[0].overrides),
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
        wanted = [(spec.variant, _timed_precision(spec)) for spec in specs]
        is_start = len(done) < len(wanted) and done == wanted[: len(done)]
        speed = stored if is_start and stored.model_copy(update={"timings": []}) == speed else speed
    for spec in specs[len(speed.timings) :]:
        with devices.enough_memory(
            'Two copies of the model must fit. Lower "batches.seconds", or choose a smaller --size.'
        ):
            timing = _against(
                baseline, baseline if spec is specs[0] else sample_of(spec, corpus), step, device, seconds
            )
        speed = speed.model_copy(update={"timings": [*speed.timings, timing]})
        speed.write(path)
        yield speed


def contestants(
    recipe: str, size: str, variants: Sequence[str], precisions: Sequence[str], overrides: dict[str, object]
) -> list[RunSpec]:
    """Returns every variant in every precision. By default, those are the ones that the device has.

    Beside the usual three, a GPU also times TF32. Strict fp32 alone would overstate the gain of half precision.
    """
    device = devices.find_device()
    precisions = precisions or devices.precisions_of(device)
    specs = [
        RunSpec.of(recipe, variant, precision, size, overrides=overrides)
        for precision in precisions
        for variant in variants
    ]
    if tuple(precisions) == PRECISIONS and devices.has_tf32(device) and not specs[0].config.gpu.tf32:
        specs += [
            RunSpec.of(recipe, variant, size=size, overrides=overrides | {"gpu.tf32": True}) for variant in variants
        ]
    return specs
