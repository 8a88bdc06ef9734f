"""The curves of a run, for its page and for TensorBoard."""

import math
from itertools import count
from weakref import WeakKeyDictionary

from nanbench.detectors.growth import Climb, Growth
from nanbench.findings.page import Curves
from nanbench.monitor.outlets import Setup
from nanbench.monitor.training import Training
from nanbench.tracing.models import Models

_DRAWN_EVERY = 512  # updates
_MOST_MODELS = 8  # on the page, the latest


class Drawing:
    """The first model's curves have plain names. Those of a later one have its number."""

    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        self._count = count(1)
        self._numbers: WeakKeyDictionary[Training, int] = WeakKeyDictionary()
        self._reports: WeakKeyDictionary[Training, int] = WeakKeyDictionary()
        self._names: WeakKeyDictionary[Climb, str] = WeakKeyDictionary()
        self._curves: dict[int, Curves] = {}

    def after_event(self, training: Training) -> None:
        """A run may be killed at any time, so the page is drawn with each finding."""
        if training.responder.reports != self._reports.get(training, 0):
            self._reports[training] = training.responder.reports
            self.keep(training)
            self.draw()

    def after_update(self, training: Training) -> None:
        step = training.run.step
        if self._setup.board:
            for name, points in self._curves_of(training, latest=True).items():
                if points and points[-1][0] == step and math.isfinite(points[-1][1]):
                    self._setup.board(name, points[-1][1], step)
        if step % _DRAWN_EVERY == 0:
            self.keep(training)
            self.draw()

    def keep(self, training: Training) -> None:
        if self._setup.has_page and training.recording.curves:
            self._curves[self._number(training)] = self._curves_of(training, latest=False)
            self._curves = dict(sorted(self._curves.items())[-_MOST_MODELS:])

    def draw(self) -> None:
        self._setup.outlet.draw({name: points for some in self._curves.values() for name, points in some.items()})

    def _number(self, training: Training) -> int:
        if training not in self._numbers:
            self._numbers[training] = next(self._count)
        return self._numbers[training]

    def _curves_of(self, training: Training, *, latest: bool) -> Curves:
        growth = next(each for each in training.detectors if isinstance(each, Growth))
        climbs = [each for each in growth.climbs.values() if each.is_attention]
        self._name(climbs)
        names = [self._names[climb] for climb in climbs]
        lines = [f"{name} ({place})" if names.count(name) > 1 else name for place, name in enumerate(names, 1)]
        scores = {f"largest attention logit/{line}": climb.values for line, climb in zip(lines, climbs, strict=True)}
        number = self._number(training)
        suffix = f"/model {number}" if number > 1 else ""
        curves = training.recording.curves | scores
        return {name + suffix: curve.latest if latest else list(curve.points) for name, curve in curves.items()}

    def _name(self, climbs: list[Climb]) -> None:
        unnamed = [climb for climb in climbs if climb not in self._names]
        if unnamed:
            models = Models(module for climb in unnamed if (module := climb.place.module) is not None)
            self._names.update({climb: models.name_of(climb.place.module) or "the top level" for climb in unnamed})
