"""One update: the forward and backward passes over its batches, and the optimiser's steps.

Everything that depends on a gradient is decided on the device. The host waits once, at the end, to read what happened.
"""

import math
from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, field

import torch
from torch import Tensor

from nanbench.bench.config.protocol import stops_at_first_fault
from nanbench.bench.config.run_spec import RunSpec
from nanbench.bench.config.schema import Optimiser
from nanbench.bench.models.system import Batch, Loss, Step, System
from nanbench.bench.runtime.products import fast_products
from nanbench.bench.runtime.ranks import ALONE, Ranks
from nanbench.bench.runtime.sharing import GradientSharing
from nanbench.bench.seeds import seed_torch
from nanbench.bench.training.failures import Failure
from nanbench.bench.training.interventions import interventions
from nanbench.bench.training.optimiser import ScaleOnDevice, make_optimiser, step_unless
from nanbench.bench.training.peaks import largest_values
from nanbench.precision.master import MasterWeights
from nanbench.precision.policy import arithmetic
from nanbench.precision.scaling import LossScaler


@dataclass
class Result:
    """This is what the host reads from the device after one update."""

    loss: float = math.nan  # of the last phase, or NaN if any phase's was not finite
    gradient_norm: float = math.nan
    applied: bool = True
    failure: Failure | None = None
    peaks: dict[str, float] = field(default_factory=dict)
    state_norm: float | None = None  # of all weights afterwards, if it was read


def forward_context(spec: RunSpec, device: torch.device, *, emulated: bool = True) -> AbstractContextManager[None]:
    return arithmetic(spec.number_format, whole_model=spec.is_whole_model, device=device, emulated=emulated)


def _loss_scaler(spec: RunSpec) -> LossScaler:
    settings = spec.config.scaler
    floor = settings.floor
    if stops_at_first_fault(spec.precision, spec.config.system):
        floor = settings.initial / 2
    return LossScaler(settings.initial, settings.window, floor, applied=spec.precision == "fp16")


class Updater:
    """An updater owns the master weights, the optimizer and the loss scale.

    The trainer calls `update` for each step.
    """

    def __init__(
        self, spec: RunSpec, model: System, device: torch.device, ranks: Ranks = ALONE, *, emulated: bool = True
    ) -> None:
        self.spec = spec
        self.model = model
        self.device = device
        self.ranks = ranks
        self._emulated = emulated
        self.master = MasterWeights(model, copied=spec.rounding == "master")
        self.scaler = _loss_scaler(spec)
        self._sharing = GradientSharing(model, self.master.weights, ranks)
        self._buffers = list(model.buffers())
        self._interventions = interventions(spec.config, model, ranks)
        pairs = zip(model.named_parameters(), self.master.weights, strict=True)
        self._trained = {name: master for (name, weight), master in pairs if weight.requires_grad}
        self.start_stage(spec.config.optimiser)

    def start_stage(self, settings: Optimiser) -> None:
        self.settings = settings
        self.optimiser = make_optimiser(self.master.weights, settings, self.spec.rounding, self.spec.seed)

    def update(self, batches: list[Batch], step: Step, rate: float, seed: int, *, sampled: bool = False) -> Result:
        """`batches` are this rank's share. Every rank gets the same result. A `sampled` update reads the peaks too."""
        buffers = [buffer.clone() for buffer in self._buffers]
        objectives = [self.model.losses(batch, step._replace(accumulating=len(batches) > 1)) for batch in batches]
        scale = ScaleOnDevice(self.scaler, self.device)
        readings: list[Tensor] = []
        counts: list[float] = []
        self._sharing.start_update(len(batches))
        with fast_products(self.device), largest_values(self.model.modules() if sampled else ()) as peaks:
            while passes := self._passes(objectives, scale.scale, seed, phase=len(counts)):
                total, count = passes
                readings += [total, self._step(scale, count, rate)]
                counts.append(count)
        self.ranks.average(self._buffers, counted=bool(batches))
        reads_state = sampled or self.device.type != "cpu"  # where asking afterwards would be a second wait
        readings += [*peaks.values(), *([self._state_norm()] if reads_state else [])]
        values = iter(torch.stack([reading.double() for reading in readings]).tolist() if readings else [])

        result = Result()
        losses: list[float] = []
        for phase, count in enumerate(counts):
            loss = next(values) / count
            norm = next(values)
            if self.scaler.at_floor:  # the run ended with the last phase, and this one took no step
                continue
            if not (result.failure or math.isfinite(loss + norm)):
                result.failure = Failure(batches, step, seed, phase, self.scaler.scale, buffers)
            losses.append(loss)
            result.gradient_norm, result.applied = norm, result.applied and math.isfinite(norm)
            self.scaler.update(math.isfinite(norm))
        result.loss = losses[-1] if all(map(math.isfinite, losses)) else math.nan
        result.peaks = {name: next(values) for name in peaks}
        result.state_norm = next(values, None)
        if result.applied and self._interventions:
            with torch.no_grad():
                for intervention in self._interventions:
                    intervention.after_update(self._trained)
            self.master.round_into_model(every=True)
        return result

    def _next_loss(self, objective: Iterator[Loss]) -> Loss | None:
        with forward_context(self.spec, self.device, emulated=self._emulated):
            loss = next(objective, None)
            if loss is None:
                return None
            return self.with_added_terms(loss, self.model)

    def with_added_terms(self, loss: Loss, model: System) -> Loss:
        """Adds what the run's remedies add to the loss of the forward pass that has just ended."""
        for intervention in self._interventions:
            added = intervention.added_loss(model)
            if added is not None:
                loss = Loss(loss.total + added * loss.count, loss.count)
        return loss

    def _passes(
        self, objectives: list[Iterator[Loss]], scale: Tensor, seed: int, phase: int
    ) -> tuple[Tensor, float] | None:
        """Runs one phase's passes, and returns their summed loss and its count. Returns None if no phase is left."""
        totals = []
        count = 0.0
        for place, objective in enumerate(objectives):
            seed_torch(self.device, seed, self.ranks.rank + place * self.ranks.size, phase)
            with self._sharing.one_pass(is_last=place == len(objectives) - 1):
                loss = self._next_loss(objective)
                if loss is not None:
                    (self._sharing.announced(loss).total.float() * scale.float()).backward()
                    totals.append(loss.total.detach().float())
                    count += loss.count
        count, passes = self.ranks.total(count, len(totals))
        if not passes:
            return None
        total = torch.stack(totals).sum().double() if totals else torch.zeros_like(scale)
        return self.ranks.summed(total), max(count, 1)

    def _step(self, scale: ScaleOnDevice, count: float, rate: float) -> Tensor:
        """Returns the gradient's norm. If that is not finite, no step was taken."""
        self.master.take_gradients()
        self._sharing.sum_gradients()
        gradients = [weight.grad for weight in self.master.weights if weight.grad is not None]
        norm = torch.zeros_like(scale.scale)
        if gradients:
            if self.scaler.applied or count != 1:
                torch._foreach_div_(gradients, (scale.scale * count).float())
            if self.settings.nonfinite_gradients == "zero":
                for gradient in gradients:
                    gradient.nan_to_num_(0, 0, 0)
            norm = torch.nn.utils.get_total_norm(gradients, foreach=True).double()
            if self.settings.clip:
                torch._foreach_mul_(gradients, (torch.full_like(norm, self.settings.clip) / norm).clamp(max=1).float())
        step_unless(self.optimiser, ~norm.isfinite() | scale.at_floor, rate)
        self.master.round_into_model()
        self.master.clear_gradients()
        scale.update(norm.isfinite())
        return norm

    @torch.no_grad()
    def _state_norm(self) -> Tensor:
        """The master weights are read, so that the check takes the same few operations in every precision."""
        return torch.stack(torch._foreach_norm(self.master.weights)).sum()
