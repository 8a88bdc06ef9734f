"""One update: the forward and backward passes over its batches, and the optimiser's steps."""

import math
from contextlib import AbstractContextManager
from dataclasses import dataclass

import torch
from torch import Tensor

from nanbench.bench.config.cell import Cell
from nanbench.bench.config.schema import Optimiser
from nanbench.bench.models.system import Batch, Step, System
from nanbench.bench.runtime.ranks import ALONE, Ranks
from nanbench.bench.seeds import seed_torch
from nanbench.bench.training.adam import Adam
from nanbench.precision.master import MasterWeights
from nanbench.precision.policy import arithmetic
from nanbench.precision.scaling import LossScaler


@dataclass(frozen=True)
class Failure:
    """A phase of an update whose gradients were not finite, with what it takes to run it again."""

    batches: list[Batch]
    step: Step
    seed: int
    phase: int
    scale: float
    buffers: list[Tensor]


@dataclass
class Result:
    loss: float = math.nan  # of the last phase, or NaN if any phase's was not finite
    gradient_norm: float = math.nan
    applied: bool = True
    failure: Failure | None = None


def forward_context(cell: Cell, device: torch.device) -> AbstractContextManager[None]:
    return arithmetic(cell.precision, whole_model=cell.config.half == "whole-model", device=device)


class Updater:
    def __init__(self, cell: Cell, model: System, device: torch.device, ranks: Ranks = ALONE) -> None:
        self.cell, self.model, self.device, self.ranks = cell, model, device, ranks
        self.master = MasterWeights(model)
        self.scaler = LossScaler(**cell.config.scaler.model_dump(), applied=cell.precision == "fp16")
        self._buffers = list(model.buffers())
        self.start_stage(cell.config.optimiser)

    def start_stage(self, settings: Optimiser) -> None:
        self.settings = settings
        self.optimiser = Adam(self.master.weights, settings)

    def update(self, batches: list[Batch], step: Step, rate: float, seed: int) -> Result:
        """`batches` are this rank's share. Every rank gets the same result."""
        buffers = [buffer.clone() for buffer in self._buffers]
        objectives = [self.model.losses(batch, step) for batch in batches]
        result = Result()
        losses: list[float] = []
        while not self.scaler.at_floor:
            phase, scale = len(losses), self.scaler.scale
            totals, count = [], 0.0
            for place, objective in enumerate(objectives):
                seed_torch(self.device, seed, self.ranks.rank + place * self.ranks.size, phase)
                with forward_context(self.cell, self.device):
                    loss = next(objective, None)
                if loss is not None:
                    (loss.total * scale).backward()
                    totals.append(loss.total.detach().float())
                    count += loss.count
            total, count, passes = self.ranks.total(
                float(torch.stack(totals).sum()) if totals else 0, count, len(totals)
            )
            if not passes:
                break
            losses.append(total / max(count, 1))
            result.gradient_norm, applied = self._step(scale * max(count, 1), rate)
            result.applied &= applied
            if not (result.failure or (applied and math.isfinite(losses[-1]))):
                result.failure = Failure(batches, step, seed, phase, scale, buffers)
        self.ranks.average(self._buffers, counted=bool(batches))
        result.loss = losses[-1] if all(map(math.isfinite, losses)) else math.nan
        return result

    def _step(self, divisor: float, rate: float) -> tuple[float, bool]:
        gradients = self.master.take_gradients(divisor)
        if self.ranks.size > 1:
            gradients = self.ranks.sum_gradients(self.master.weights)
        if self.settings.nonfinite_gradients == "zero":
            for gradient in gradients:
                gradient.nan_to_num_(0, 0, 0)
        norm = float(torch.nn.utils.get_total_norm(gradients, foreach=True))
        if finite := math.isfinite(norm):
            if self.settings.clip and norm > self.settings.clip:
                torch._foreach_mul_(gradients, self.settings.clip / norm)
            self.optimiser.step(rate)
            self.master.round_into_model()
        self.master.clear_gradients()
        self.scaler.update(finite)
        return norm, finite
