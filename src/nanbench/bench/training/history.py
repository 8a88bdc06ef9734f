"""What a run has done so far: the counts and curves that its record will hold."""

import math
from dataclasses import dataclass, field
from typing import Any

from nanbench.bench.records import HeldOut

_RECENT_LOSSES = 20


@dataclass
class History:
    """Every checkpoint holds it, so a resumed run goes on counting."""

    updates: int = 0  # applied
    attempts: int = 0  # applied or skipped
    skipped_updates: int = 0
    nonfinite_losses: int = 0
    nonfinite_streak: int = 0
    first_nonfinite_update: int | None = None
    rollbacks: int = 0
    timed_seconds: float = 0
    timed_audio_seconds: float = 0
    training_seconds: float = 0
    recent_losses: list[float] = field(default_factory=list)
    peaks: dict[str, float] = field(default_factory=dict)
    points: list[dict[str, float]] = field(default_factory=list)
    checks: list[tuple[int, float | None]] = field(default_factory=list)  # of the held-out loss, by update
    last_check: dict[str, Any] | None = None  # the last that was finite, as a `HeldOut`
    machines: list[str] = field(default_factory=list)  # each kind of hardware that took a part of the run

    def note_machine(self, hardware: str) -> None:
        if hardware not in self.machines:
            self.machines.append(hardware)

    def count(self, loss: float, *, applied: bool, fault: bool) -> None:
        """`fault` is a non-finite value that the loss scaler is not there to absorb."""
        self.attempts += 1
        if fault and self.first_nonfinite_update is None:
            self.first_nonfinite_update = self.updates + 1
        self.updates += applied
        self.skipped_updates += not applied
        if math.isfinite(loss):
            self.nonfinite_streak = 0
            self.recent_losses = [*self.recent_losses[1 - _RECENT_LOSSES :], loss]
        else:
            self.nonfinite_losses += 1
            self.nonfinite_streak += 1

    def note_peaks(self, peaks: dict[str, float]) -> None:
        self.peaks |= {name: max(peak, self.peaks.get(name, 0.0)) for name, peak in peaks.items()}

    def note_check(self, check: HeldOut) -> None:
        self.checks.append((self.updates, check.loss))
        if check.loss is not None:
            self.last_check = check.model_dump()

    def best_check(self, since: int) -> int:
        """Returns the update of the lowest held-out loss."""
        checks = [(loss, update) for update, loss in self.checks if loss is not None and update >= since]
        return min(checks, default=(0, self.updates))[1]

    def for_fork(self) -> "History":
        """Where the run is, and what it has learned. Counts, times and curves are the fork's own."""
        kept = ("updates", "attempts", "rollbacks", "recent_losses", "last_check")
        return History(**{name: getattr(self, name) for name in kept}, checks=self.checks[-1:])

    @property
    def final_loss(self) -> float | None:
        if not self.recent_losses:
            return None
        return sum(self.recent_losses) / len(self.recent_losses)
