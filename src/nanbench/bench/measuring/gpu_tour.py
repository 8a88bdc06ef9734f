"""All that a borrowed GPU should measure, the most valuable first, in steps that are each kept."""

import time
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from pathlib import Path

import torch

from nanbench.bench.analysis.speed import SPEED_FILE, Speed
from nanbench.bench.measuring.gpu_checks import checks, runnable_recipes
from nanbench.bench.measuring.side_by_side import Task, run_side_by_side
from nanbench.bench.measuring.speed import contestants, measure_speed
from nanbench.bench.report.gpu_checks import CHECKS_FILE, GpuChecks
from nanbench.bench.runtime import machine
from nanbench.errors import InputError
from nanbench.files import read_text, write_text

_SPENT_FILE = "seconds-of-training.txt"


@dataclass(frozen=True)
class Tour:
    """A tour makes the checks, trains for a set time, takes the timings alone, and then trains what is left."""

    out: Path
    device: torch.device
    tasks: list[Task]  # the runs, in the order of their value
    at_once: int
    training_seconds: float  # before the timings, over all calls
    timed_size: str
    timed_seconds: float  # for each comparison

    def steps(self, until: float) -> Generator[str]:
        """Takes the steps that `out` lacks, and yields a line after each. No run trains past `until`."""
        yield from self._checks()
        yield from self._first_runs(until)
        if time.monotonic() < until or not self._has_time_for_runs():
            yield from self._timings()
            yield from run_side_by_side(self.tasks, self.at_once, until)

    @property
    def is_done(self) -> bool:
        return not any(task.is_waiting for task in self.tasks) and not any(map(self._is_untimed, runnable_recipes()))

    def _checks(self) -> Iterator[str]:
        path = self.out / CHECKS_FILE
        hardware = machine.hardware(self.device)
        if not path.exists():
            found = GpuChecks(checks=list(checks(self.device)), hardware=hardware, versions=machine.versions())
            found.write(path)
            yield str(found)
        began_on = GpuChecks.read(path).hardware
        if began_on != hardware:
            raise InputError(f"{self.out}: was begun on {began_on}. Choose another --out.")

    def _spent(self) -> float:
        path = self.out / _SPENT_FILE
        return float(read_text(path)) if path.exists() else 0.0

    def _has_time_for_runs(self) -> bool:
        return self._spent() < self.training_seconds and any(task.is_waiting for task in self.tasks)

    def _first_runs(self, until: float) -> Iterator[str]:
        if not self._has_time_for_runs():
            return
        if self.device.type == "cuda":
            torch.cuda.empty_cache()
        spent = self._spent()
        started = time.monotonic()
        try:
            yield from run_side_by_side(self.tasks, self.at_once, min(until, started + self.training_seconds - spent))
        finally:
            write_text(self.out / _SPENT_FILE, f"{spent + time.monotonic() - started}\n")

    def _is_untimed(self, recipe: str) -> bool:
        path = self.out / "speed" / recipe / SPEED_FILE
        specs = contestants(recipe, self.timed_size, ("reported", "fixed"), (), {})
        is_timed = path.exists() and len(Speed.read(path).timings) == len(specs)
        return not (is_timed or path.with_name("not-timed.txt").exists())

    def _timings(self) -> Iterator[str]:
        for recipe in filter(self._is_untimed, runnable_recipes()):
            specs = contestants(recipe, self.timed_size, ("reported", "fixed"), (), {})
            path = self.out / "speed" / recipe / SPEED_FILE
            try:
                for speed in measure_speed(specs, None, path, self.timed_seconds):
                    yield "  ".join(list(speed.lines())[-1])
            except InputError as error:  # one model that does not fit must not cost the others their turn
                write_text(path.with_name("not-timed.txt"), f"{error}\n")
                yield f"{recipe}: not timed. {error}"
        if self.device.type == "cuda":
            torch.cuda.empty_cache()
