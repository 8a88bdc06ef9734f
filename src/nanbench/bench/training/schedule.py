"""The learning rate over a stage."""

import math

from nanbench.bench.config.schema import Schedule

_EXPONENTIAL_END = 0.01  # where no final rate is given, as an exponential never reaches zero


def rate_share(schedule: Schedule, update: int, updates: int) -> float:
    """Returns the share of the peak rate at this update, counted from 1."""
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
