"""The optimiser and its learning rate."""

import math

import torch
from torch import Tensor

from nanbench.configuration.schema import Optimiser, Schedule

_EXPONENTIAL_END = 0.01  # where no final rate is given, as an exponential never reaches zero


def make_optimiser(weights: list[Tensor], settings: Optimiser) -> torch.optim.Optimizer:
    kind = torch.optim.AdamW if settings.kind == "adamw" else torch.optim.Adam
    return kind(weights, 0.0, settings.betas, settings.epsilon, settings.weight_decay, fused=True)


def rate_share(schedule: Schedule, update: int, updates: int) -> float:
    """The share of the peak rate at this update, counted from 1."""
    warmup = max(1.0, schedule.warmup * updates)
    decay_starts = warmup + schedule.hold * updates
    if update <= decay_starts or schedule.decay == "none":
        return min(1.0, update / warmup)
    if schedule.decay == "inverse_sqrt":
        return math.sqrt(decay_starts / update)
    done = (update - decay_starts) / (updates + 1 - decay_starts)
    if schedule.decay == "exponential":
        return float((schedule.final or _EXPONENTIAL_END) ** done)
    left = 1 - done if schedule.decay == "linear" else (1 + math.cos(math.pi * done)) / 2
    return schedule.final + (1 - schedule.final) * left
