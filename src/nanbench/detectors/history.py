"""The few numbers of each update, kept within a bound however long the run is."""

import math
from collections import deque
from statistics import median
from typing import NamedTuple

BLOCK = 16  # updates
_MOST_POINTS = 1024
_MOST_BLOCKS = 512
_FIRST = 4
_RISEN = 3  # times the lowest loss
_COLLAPSED = 256


class Measures(NamedTuple):
    """These are the numbers of one update."""

    step: int
    loss: float
    norm: float  # of the unscaled gradient
    rate: float
    size: float  # of its input, in elements
    weights: float  # their norm

    def unscaled(self, scale: float) -> "Measures":
        return self._replace(loss=self.loss / scale, norm=self.norm / scale)


class Curve:
    """When it is full, every other point goes."""

    def __init__(self) -> None:
        self.points: list[tuple[int, float]] = []
        self.latest: list[tuple[int, float]] = []  # the newest point, which a long curve may have left out
        self._every = 1
        self._count = 0

    def add(self, step: int, value: float) -> None:
        self.latest = [(step, value)]
        if self._count % self._every == 0:
            self.points += self.latest
        self._count += 1
        if len(self.points) >= _MOST_POINTS:
            self.points, self._every = self.points[::2], 2 * self._every

    def divide(self, divisor: float) -> None:
        self.points = [(step, value / divisor) for step, value in self.points]
        self.latest = [(step, value / divisor) for step, value in self.latest]


class History:
    """It holds the updates whose loss was finite.

    A block has their medians, but their first step and their largest norm.
    """

    def __init__(self) -> None:
        self.recent: deque[Measures] = deque(maxlen=4 * BLOCK)
        self.blocks: deque[Measures] = deque(maxlen=_MOST_BLOCKS)
        self.best: Measures | None = None
        self.count = 0
        self.is_adversarial = False  # several optimizers have losses of their own, and none need fall
        self.step_location: str | None = None
        self.saved: deque[tuple[int, str]] = deque(maxlen=256)  # checkpoints, each after which update
        self.loss_location: str | None = None
        self.first_norm = math.nan
        self.has_diverged = False
        self.failed_at: int | None = None  # the first update that was not finite after the loss had blown up
        self.level_before_mend = math.nan
        self.lost_level = math.nan  # to which a diverged loss may still come back
        self._first: list[float] = []
        self._scales: tuple[float, float] | None = None  # the highest, and the last

    @property
    def first_loss(self) -> float:
        return median(self._first or [math.nan])

    @property
    def level(self) -> float:
        return median([update.loss for update in self.recent][-2 * BLOCK :] or [math.nan])

    @property
    def has_new_block(self) -> bool:
        return self.count % BLOCK == 0

    @property
    def lowest(self) -> Measures:
        """This is the best block, or in a short run the best update."""
        if self.best and self.count > len(self.recent):
            return self.best
        return min(self.recent, key=lambda each: each.loss)

    @property
    def latest_loss(self) -> float:
        return median([update.loss for update in self.recent][-3:] or [math.nan])

    def course(self) -> list[str]:
        """Says what the loss and its scale did, where that is evidence of trouble."""
        sentences = []
        is_told = self.failed_at or self.has_diverged
        if (
            not is_told
            and self.count > BLOCK
            and self.latest_loss > _RISEN * max(self.lowest.loss, self.first_loss / _RISEN) > 0
        ):
            low = self.lowest
            sentences.append(f"The loss had risen from {low.loss:.3g} at update {low.step} to {self.latest_loss:.3g}.")
        if self._scales and self._scales[1] < min(1, self._scales[0] / _COLLAPSED):
            sentences.append(f"The loss scale collapsed from {self._scales[0]:g} to {self._scales[1]:g}.")
        if self.failed_at:
            sentences.append(f"A non-finite value followed at update {self.failed_at}.")
        return sentences

    def unscale(self, scale: float) -> None:
        """Takes out a factor that has turned out to be a loss scale."""
        self.recent = deque((each.unscaled(scale) for each in self.recent), self.recent.maxlen)
        self.blocks = deque((each.unscaled(scale) for each in self.blocks), self.blocks.maxlen)
        self.best = self.best and self.best.unscaled(scale)
        self.first_norm /= scale
        self.level_before_mend /= scale
        self.lost_level /= scale
        self._first = [loss / scale for loss in self._first]

    def add_scale(self, scale: float) -> None:
        self._scales = max(scale, self._scales[0] if self._scales else 0), scale

    def add(self, update: Measures) -> None:
        self.recent.append(update)
        self.count += 1
        if not math.isfinite(self.first_norm):
            self.first_norm = update.norm
        if len(self._first) < _FIRST:
            self._first.append(update.loss)
        if self.has_new_block:
            steps, losses, norms, *others = zip(*list(self.recent)[-BLOCK:], strict=True)
            largest = max(filter(math.isfinite, norms), default=math.nan)
            block = Measures(steps[0], median(losses), largest, *map(median, others))
            self.blocks.append(block)
            self.best = block if self.best is None or block.loss < self.best.loss else self.best
