"""What one update takes on a GPU, counted on fake tensors: its peak memory and its arithmetic."""

import copy
import gc
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from itertools import accumulate
from typing import Any, NamedTuple

import torch

from nanbench.bench.analysis.memory import Footprint, Memory, MethodCheck
from nanbench.bench.config.protocol import BASELINES, EVERY_PRECISION
from nanbench.bench.config.recipes import find_recipe
from nanbench.bench.config.run_spec import RunSpec
from nanbench.bench.config.schema import Stage
from nanbench.bench.corpora.clip import SAMPLE_RATE
from nanbench.bench.measuring.dry_run import dry_run, fake_copy
from nanbench.bench.measuring.samples import made_up_batch, untrained_model
from nanbench.bench.models.building import place_model
from nanbench.bench.models.features import mel_transform
from nanbench.bench.models.system import Batch, Step, System
from nanbench.bench.runtime import machine
from nanbench.bench.training.update import Updater

CLIP_SECONDS = 16  # about the longest of LibriSpeech's training clips
_MOST_BATCHES = 2  # from the second batch of an update on, the gradients are held too, and nothing more is


class Counted(NamedTuple):
    """This is what one update asks of a device."""

    peak_bytes: int
    flops: float  # of products and convolutions
    moved_bytes: float  # read and written
    operations: float  # each of which is a call from the host


def measured_peak_bytes(run: Callable[[], object], device: torch.device) -> int:
    """Returns the peak of torch's tensors in a real run, over what was held before."""
    gc.collect()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        run()
        return torch.cuda.max_memory_allocated(device) - before
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler announces itself
    with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profile:
        run()
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    return int(max(accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns()))))


def count_update(
    spec: RunSpec, model: System, batches: Sequence[Batch], step: Step, stage: Stage, device: torch.device
) -> Counted:
    """Counts with the weights, the optimizer's state and the batches. It runs the training loop's own update."""
    model = place_model(spec, copy.deepcopy(model), torch.device("cpu")).train()
    with dry_run(device) as run, ExitStack() as after:
        after.callback(mel_transform.cache_clear)  # or a later run would be handed this one's fake filters
        updater = Updater(spec, fake_copy(model, run), device, emulated=False)
        updater.start_stage(stage.optimiser)
        for own, weight in zip(model.parameters(), updater.master.weights, strict=True):
            if own.requires_grad:  # as after an earlier update
                moments = {name: torch.zeros_like(weight) for name in ("exp_avg", "exp_avg_sq")}
                updater.optimiser.state[weight] = moments | {"step": torch.zeros((), device=device)}
        placed = [{name: run.placed(value) for name, value in batch.items()} for batch in batches]
        run.peak_bytes = run.live_bytes
        run.moved_bytes = 0
        run.operations = 0
        updater.update(placed, step, stage.optimiser.learning_rate, seed=0)
        return Counted(run.peak_bytes, run.flops, run.moved_bytes, run.operations)


def _full_batch(stage: Stage, model: System) -> Batch:
    seconds = min(CLIP_SECONDS, stage.batches.longest_clip or CLIP_SECONDS)
    batch = made_up_batch(stage.batches, int(seconds * SAMPLE_RATE), 0)
    return {name: value for name, value in batch.items() if name != "mouths" or model.needs_video}


def count_stages(spec: RunSpec, model: System, device: torch.device, most: int = _MOST_BATCHES) -> Iterator[Counted]:
    """Counts one update of pre-training, if there is any, and one of training. Each has full batches of long clips."""
    config = spec.config
    for stage in filter(None, (config.pretraining, config)):
        count = stage.batches.accumulate * stage.batches.enlarge
        batches = [_full_batch(stage, model)] * min(count, most)
        counted = count_update(spec, model, batches, Step(stage is not config, 0.9), stage, device)
        share = len(batches) / count
        yield Counted(counted.peak_bytes, *(value / share for value in counted[1:]))


def with_every_layer(spec: RunSpec) -> RunSpec:
    """The peak comes in an update from which LayerDrop has dropped nothing."""
    if not spec.config.model.get("layer_drop"):
        return spec
    return RunSpec.of(
        spec.recipe, spec.variant, spec.precision, spec.size, overrides={**spec.overrides, "model.layer_drop": 0}
    )


def check_method(spec: RunSpec) -> MethodCheck:
    """Returns the count on fake CPU tensors, beside the profiler's of a real update."""
    cpu = torch.device("cpu")
    model = untrained_model(spec)
    step = Step(pretraining=False, progress=0.9)

    def two_updates() -> None:  # the second has the optimizer's state to carry
        updater = Updater(spec, place_model(spec, copy.deepcopy(model), cpu).train(), cpu)
        batch = _full_batch(spec.config, model)
        updater.start_stage(spec.config.optimiser)
        for seed in range(2):
            updater.update([batch], step, 1e-7, seed)

    counted = count_update(spec, model, [_full_batch(spec.config, model)], step, spec.config, cpu).peak_bytes
    return MethodCheck(
        size=spec.size, counted_mb=counted / 1e6, measured_mb=measured_peak_bytes(two_updates, cpu) / 1e6
    )


def count_memory(recipe: str, size: str, overrides: Mapping[str, Any]) -> Memory:
    """Counts `reported` and `fixed` in each precision. The method is checked at the recipe's first size."""
    known = find_recipe(recipe)[1]
    variants = [name for name in BASELINES if name in known.variants] or list(known.variants)[:1]
    specs = {name: with_every_layer(RunSpec.of(recipe, name, size=size, overrides=overrides)) for name in variants}
    check = check_method(RunSpec.of(recipe, variants[0], size=next(iter(known.sizes))))
    footprints = []
    peaks: dict[str, int] = {}
    for variant, in_fp32 in specs.items():
        model = untrained_model(in_fp32)
        for spec in (in_fp32.at(precision, 1, 0) for precision in EVERY_PRECISION):
            same = spec.computation
            if same not in peaks:
                peaks[same] = max(each.peak_bytes for each in count_stages(spec, model, torch.device("cuda", 0)))
            footprints.append(Footprint(variant=variant, precision=spec.precision, peak_memory_gb=peaks[same] / 1e9))
    return Memory(
        recipe=recipe,
        size=size,
        overrides=dict(overrides),
        footprints=footprints,
        check=check,
        versions=machine.versions(),
        commit=machine.commit(),
    )
