"""Timing several things by turns, so that drift in the machine touches each alike."""

import time
from collections.abc import Callable
from statistics import median
from typing import Any


def first_updates(trainer: Any, updates: int) -> None:
    """Trains on the run's first batches again, so that each turn has the same work."""
    trainer.history.attempts = 0
    for _ in range(updates):
        assert trainer._attempt() is None


def median_seconds(runs: dict[str, Callable[[], object]], rounds: int, warm_up: int = 3) -> dict[str, float]:
    seconds: dict[str, list[float]] = {name: [] for name in runs}
    for number in range(warm_up + rounds):
        for name in list(runs)[:: 1 if number % 2 else -1]:
            started = time.perf_counter()
            runs[name]()
            seconds[name].append(time.perf_counter() - started)
    return {name: median(times[warm_up:]) for name, times in seconds.items()}
