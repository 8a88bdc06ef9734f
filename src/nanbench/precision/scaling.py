"""Dynamic loss scaling, and the floor that ends a run."""

from dataclasses import dataclass

# An overflow that a loss scale of at least this avoids is a scaler's normal skip. One that needs less is a fault.
SUNK_SCALE = 2**-7


@dataclass
class LossScaler:
    """Halves on each non-finite gradient and doubles after `window` clean updates in a row.

    bf16 and fp32 need no scale (`applied` is false), but keep the same account of it. So one rule, the floor,
    decides in every precision how many skipped updates are too many.
    """

    initial: float
    window: int
    floor: float
    applied: bool
    level: float = 0.0
    clean_updates: int = 0

    def __post_init__(self) -> None:
        self.level = self.level or self.initial

    @property
    def scale(self) -> float:
        return self.level if self.applied else 1.0

    @property
    def at_floor(self) -> bool:
        return self.level <= self.floor

    def update(self, finite: bool) -> None:
        if not finite:
            self.level /= 2
            self.clean_updates = 0
            return
        self.clean_updates += 1
        if self.clean_updates % self.window == 0:
            self.level = self.level * 2 if self.applied else min(self.level * 2, self.initial)
