"""A published checkpoint in half precision: its word errors, each layer's headroom, and its gradient's fidelity."""

import math
import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import product
from pathlib import Path

import torch

from nanbench.bench.config.protocol import PROTOCOL
from nanbench.bench.config.schema import Gpu
from nanbench.bench.corpora.clip import SAMPLE_RATE, Split, first_by_hash
from nanbench.bench.corpora.store import Corpus
from nanbench.bench.measuring.checkpoint import Checkpoint
from nanbench.bench.privacy import public
from nanbench.bench.progress import progress
from nanbench.bench.report.pretrained import SMALL_STEP, Arm, Gradients, Layer, Pretrained, Reading
from nanbench.bench.runtime import devices, machine
from nanbench.bench.scoring.wer import WordErrors, unit_for
from nanbench.diagnosis.gradients import Gradient, cosine, gradient_of
from nanbench.diagnosis.invariances import idle_biases
from nanbench.diagnosis.ranges import ForecastingMeter
from nanbench.errors import InputError
from nanbench.precision.policy import arithmetic
from nanbench.remedies.kinds import DropBias

_SAVED_EVERY = 5  # utterances
_CLIP_SECONDS = (2.5, 4)  # short enough for the backward pass of a 600M model
_IDENTITY = {
    "model",
    "revision",
    "parameters",
    "corpus",
    "fingerprint",
    "listed",
    "unit",
    "hardware",
    "emulated",
    "gpu",
}


@dataclass(frozen=True)
class Scope:
    """This says how much of a checkpoint is measured."""

    utterances: int | None
    clips: int  # for the gradients
    precisions: Sequence[str]
    attentions: Sequence[str]


def _short_clips(test: Split, count: int) -> list[int]:
    """Returns the first by name of those that last 2.5 to 4 s, or the nearest to that."""
    low, high = _CLIP_SECONDS
    outside = [max(0, low - seconds, seconds - high) for seconds in test.samples / SAMPLE_RATE]
    return sorted(range(len(test)), key=lambda index: (outside[index], test.ids[index]))[:count]


def _by_layer(meter: ForecastingMeter, model: torch.nn.Module, before: list[Layer]) -> list[Layer]:
    """Returns the tightest module of each numbered layer so far, in the model's order."""
    ranges = meter.ranges()
    layers = {layer.layer: layer for layer in before}
    for name in (name for name, _ in model.named_modules() if name in ranges):
        numbered = re.match(r".*?\.\d+\b", name)
        layer = numbered[0] if numbered else name
        if layer not in layers or ranges[name].largest > layers[layer].largest:
            module = name.removeprefix(layer).lstrip(".")
            layers[layer] = Layer(layer=layer, module=module, op=ranges[name].op, largest=ranges[name].largest)
    return list(layers.values())


class _Measurement:
    """This adds to a checkpoint's file piece by piece, so that a stop loses little."""

    def __init__(self, checkpoint: Checkpoint, test: Split, stored: Pretrained, path: Path) -> None:
        self._checkpoint = checkpoint
        self._test = test
        self.stored = stored
        self._path = path

    def keep(self, **changes: object) -> None:
        self.stored = self.stored.model_copy(update=changes)
        self.stored.write(self._path)

    @property
    def remedy(self) -> DropBias | None:
        if self.stored.idle_biases is None:
            (index,) = _short_clips(self._test, 1)
            found = idle_biases(self._checkpoint.step(self._test.sound(index), self._test.texts[index], "fp32"))
            self.stored = self.stored.model_copy(update={"idle_biases": list(found.biases) if found else []})
        if not self.stored.idle_biases:
            return None
        return DropBias(tuple(self.stored.idle_biases))

    def read(self, arms: list[Arm], chosen: list[int]) -> None:
        """Adds to each arm's reading those of `chosen` that it lacks."""
        readings = dict(self.stored.readings)
        layers = {False: self.stored.layers, True: self.stored.mended_layers}
        checkpoint = self._checkpoint
        test = self._test
        for arm in arms:
            before = readings.get(arm.name, Reading(tally=[], nonfinite=0))
            meter = ForecastingMeter(torch.float16)
            new = chosen[before.errors.utterances :]
            inputs = [checkpoint.inputs(test.sound(index)) for index in new]
            with checkpoint.changed(arm.attention, self.remedy if arm.mended else None), ExitStack() as stack:
                stack.enter_context(arithmetic(arm.precision, whole_model=False, device=checkpoint.device))
                if arm.precision == "fp32":
                    stack.enter_context(meter.measuring(checkpoint.model))
                    stack.enter_context(meter.forecasting())
                heard = list(map(checkpoint.transcribe, inputs))
            errors = before.errors + WordErrors.between(
                (test.texts[index] for index in new), (text or "" for text in heard), unit_for(test.texts)
            )
            readings[arm.name] = Reading(tally=list(errors.tally), nonfinite=before.nonfinite + heard.count(None))
            layers[arm.mended] = _by_layer(meter, checkpoint.model, layers[arm.mended])
        seconds = round(int(test.samples[chosen].sum()) / SAMPLE_RATE, 2)
        self.keep(
            readings=readings, layers=layers[False], mended_layers=layers[True], utterances=len(chosen), seconds=seconds
        )

    def _gradient(self, arm: Arm, clip: int) -> Gradient | None:
        step = self._checkpoint.step(self._test.sound(clip), self._test.texts[clip], arm.precision)
        with self._checkpoint.changed(arm.attention, self.remedy if arm.mended else None):
            return gradient_of([step])

    def _cosines(self, arms: list[Arm], clip: int) -> Iterator[float | None]:
        """Compares each with fp32's gradient as published, which mending leaves as it is."""
        true = self._gradient(Arm("fp32"), clip)
        for arm in arms:
            value = cosine(self._gradient(arm, clip), true) if true else math.nan
            yield None if math.isnan(value) else value

    def compare_gradients(self, arms: list[Arm], count: int) -> None:
        """Goes on from the clips and arms that are stored, and keeps each clip's cosines as they come."""
        clips = _short_clips(self._test, count)
        names = [self._test.ids[index] for index in clips]
        stored = self.stored.gradients
        goes_on = stored is not None and stored.clips == names[: len(stored.clips)]
        by_clip = {}
        if stored and goes_on:
            by_clip = {name: list(values) for name, values in stored.by_clip.items()}
        with progress(f"{self.stored.model}: gradients", len(clips)) as show:
            for place, clip in enumerate(clips):
                wanted = [arm for arm in arms if arm.precision != "fp32" and len(by_clip.get(arm.name, [])) == place]
                if not wanted:
                    continue
                for arm, value in zip(wanted, self._cosines(wanted, clip), strict=True):
                    by_clip.setdefault(arm.name, []).append(value)
                self.keep(gradients=Gradients.of(names[: max(map(len, by_clip.values()))], by_clip))
                show(place + 1, "clips")


@torch.no_grad()
def stuck_share(model: torch.nn.Module) -> float:
    """Returns the share of the weights that, in bf16, a small step changes in neither direction."""
    stuck = 0
    for weight in model.parameters():
        half = weight.bfloat16()
        up, down = ((half.float() + step).bfloat16() for step in (SMALL_STEP, -SMALL_STEP))
        stuck += int(((up == half) & (down == half)).sum())
    return stuck / sum(weight.numel() for weight in model.parameters())


def measure(name: str, corpus: Corpus, scope: Scope, path: Path, save_mended: Path | None = None) -> Pretrained:
    """Goes on from what `path` holds, and writes it every few utterances, each time whole."""
    test = corpus.test
    device = devices.find_device()
    chosen = first_by_hash(test.ids, range(len(test)), scope.utterances)
    if not chosen:
        raise InputError(f"{corpus.folder}: has no test utterances.")
    checkpoint = Checkpoint(name, device)
    fresh = Pretrained(
        protocol=PROTOCOL,  # no correction touches the forward passes that an earlier file holds
        model=public({"model": name})["model"],
        kind=checkpoint.kind,
        revision=checkpoint.revision,
        parameters=sum(weight.numel() for weight in checkpoint.model.parameters()),
        corpus=corpus.summary["corpus"],
        fingerprint=corpus.summary["fingerprint"],
        unit=unit_for(test.texts),
        listed=len(test) + corpus.summary["splits"]["test"]["lost"],
        hardware=machine.hardware(device),
        emulated=device.type == "cpu",
        gpu=devices.set_gpu_arithmetic(Gpu(), device),
        stuck_share=stuck_share(checkpoint.model),
        versions=machine.versions(),
        commit=machine.commit(),
    )
    stored = Pretrained.read(path) if path.exists() else fresh
    stored = stored.model_copy(update={"revision": stored.revision or fresh.revision})
    if stored.model_dump(include=_IDENTITY) != fresh.model_dump(include=_IDENTITY) or stored.utterances > len(chosen):
        raise InputError(f"{path}: is of another model, data or machine, or of more utterances. Choose another --out.")
    current = {name: getattr(fresh, name) for name in ("format", "protocol", "stuck_share", "versions", "commit")}
    measurement = _Measurement(checkpoint, test, stored.model_copy(update=current), path)

    with devices.enough_memory(f"{name} does not fit this machine with its gradients. --clips 0 leaves them out."):
        if save_mended:
            checkpoint.save_mended(measurement.remedy, save_mended)
        attentions = [attention for attention in checkpoint.attentions if attention in scope.attentions]
        axes = product(scope.precisions, attentions, (False, True) if scope.clips and measurement.remedy else (False,))
        # The fp32 pass is the reference, and shows the scores only with eager attention.
        arms = list(dict.fromkeys(Arm(half, "eager" if half == "fp32" else how, mended) for half, how, mended in axes))
        arms = list(dict.fromkeys([*arms, *(arm for arm in Arm.every() if arm.name in stored.readings)]))
        with progress(name, len(chosen)) as show:
            for count in [*range(stored.utterances or _SAVED_EVERY, len(chosen), _SAVED_EVERY), len(chosen)]:
                measurement.read(arms, chosen[:count])
                show(count, "")
        measurement.compare_gradients(arms, scope.clips)
    return measurement.stored
