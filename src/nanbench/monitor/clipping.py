"""QK-clip under --mend. It begins only when an overflow is near, and only on weights that a trial has proven."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from nanbench.capture.backward import BackwardPass
from nanbench.detectors.detector import Run
from nanbench.detectors.growth import FP16_LIMIT, Climb
from nanbench.diagnosis.head_weights import head_weights
from nanbench.diagnosis.triage import Triage
from nanbench.findings.finding import Finding
from nanbench.findings.mends import Mend
from nanbench.monitor.outlets import Outlet
from nanbench.remedies.changes import Change
from nanbench.remedies.qk_clip import HeadWeights, master_of
from nanbench.remedies.writer import Writer

NEAR = 500  # updates to the forecast overflow
_ROOM = 4  # times, for a loud batch, under fp16's limit
_SOONEST, _LATEST = 2, 32  # updates between two samples, once a clip has begun
_NOT_PROVEN = "no weights were found that lower these scores and change nothing else"


@dataclass
class _Followed:
    """This is one attention whose scores are climbing, with what has been tried on it."""

    climb: Climb
    finding: Finding
    forecasts: int = 0  # of a near overflow, in a row
    weights: HeadWeights | None = None
    places: dict[str, int] | None = None  # of those, among the pass's weights
    limit: float = math.inf  # of its logits
    is_told: bool = False


def _limit(climb: Climb) -> float:
    """Scores are held where they are, as a model that has learned to use large ones is harmed by lower ones."""
    seen = climb.latest[-1][1]
    return seen.value * min(1, FP16_LIMIT / _ROOM / (seen.in_fp16 or 1))


class Clipper:
    """It follows each attention whose growth was told."""

    def __init__(
        self,
        outlet: Outlet,
        run: Run,
        writer: Writer,
        take_changes: Callable[[], list[Change]],
        replaying: Callable[[], AbstractContextManager[Triage]],
        trained: Callable[[], list[Tensor]],
    ) -> None:
        self.factors: dict[int, tuple[str, Tensor]] = {}  # by a weight's place, with its name; for the next step
        self._outlet = outlet
        self._run = run
        self._writer = writer
        self._take_changes = take_changes
        self._replaying = replaying
        self._trained = trained
        self._followed: list[_Followed] = []
        self._masters: dict[int, Tensor] = {}
        self._gap = _SOONEST
        self._last_sample = 0

    def follow(self, climb: Climb, finding: Finding) -> None:
        self._followed.append(_Followed(climb, finding))

    def after_backward(self, backward: BackwardPass) -> None:
        step = self._run.step
        sampled = [each for each in self._followed if each.climb.latest[-1][0] == step != self._last_sample]
        if not sampled:
            return
        self._last_sample = step
        for followed in sampled:
            if followed.weights is None:
                self._begin_if_near(followed, backward)
            self._add_factors(followed)
        self._find_masters(backward)
        if any(each.weights for each in self._followed):
            self._gap = _SOONEST if self.factors else min(2 * self._gap, _LATEST)
            self._run.ask_for_sample(self._gap)
        elif self._followed:
            self._run.ask_for_sample(min(max(4, step // 16), NEAR // 4))

    def _begin_if_near(self, followed: _Followed, backward: BackwardPass) -> None:
        updates = followed.climb.overflow_in(in_any_dtype=True)
        followed.forecasts = followed.forecasts + 1 if updates is not None and updates <= NEAR else 0
        if followed.forecasts < 2 or not backward.start:  # one may come from a loud batch
            return
        try:
            self._prove(followed, backward)
        except Exception:  # a step that cannot be run again proves nothing
            followed.weights = None
        if followed.weights is None:
            self._followed.remove(followed)
            self._tell(followed, Mend(obstacle=_NOT_PROVEN))

    def _prove(self, followed: _Followed, backward: BackwardPass) -> None:
        with self._replaying() as triage:
            replay = triage.replay_of_pass(backward)
            with triage.opened(replay, 1) as rerun:
                proven = head_weights(rerun, followed.climb.place)
        if proven is None:
            return
        weights = list(backward.weights)
        own = {name: replay.models.whole.get_parameter(name) for name in proven.owners}
        if all(master_of(weight, weights, self._trained()) is not None for weight in own.values()):
            places = {id(weight): place for place, weight in enumerate(weights)}
            followed.weights = proven
            followed.limit = _limit(followed.climb)
            followed.places = {name: places[id(weight)] for name, weight in own.items()}

    def _add_factors(self, followed: _Followed) -> None:
        for logits in followed.climb.latest[-1][1].logits if followed.weights else ():
            assert followed.weights and followed.places
            for name, factors in followed.weights.to_the_limit(logits, followed.limit).items():
                self._add(followed.places[name], name, factors)

    def _add(self, place: int, name: str, factors: Tensor) -> None:
        known = self.factors.get(place, (name, factors))[1]
        self.factors[place] = name, factors.minimum(known)

    def _find_masters(self, backward: BackwardPass) -> None:
        weights = list(backward.weights)
        for place in self.factors.keys() - self._masters.keys():
            master = master_of(weights[place], weights, self._trained())
            if master is not None:
                self._masters[place] = master

    def shared_factors(self) -> list[Any]:
        """Gives the factors as plain data, for the other ranks."""
        return [[place, name, factors.tolist()] for place, (name, factors) in self.factors.items()]

    def agree_on(self, everyones: list[list[Any]], backward: BackwardPass) -> None:
        for place, name, factors in (each for some in everyones for each in some):
            self._add(place, name, torch.tensor(factors))
        self._find_masters(backward)

    def after_step(self) -> None:
        for place, (name, factors) in self.factors.items():
            if place in self._masters and factors.ndim <= self._masters[place].ndim:
                self._writer.scale(name, self._masters[place], factors)
        if not self.factors:
            return
        self.factors = {}
        self._masters = {}
        changes = self._take_changes()
        for followed in self._followed:
            own = [change for change in changes if change.target in (followed.places or ())]
            if own and not followed.is_told:
                self._tell(followed, Mend(own))

    def _tell(self, followed: _Followed, mend: Mend) -> None:
        followed.is_told = True
        finding = replace(followed.finding, mended=mend.words(), was_mended=bool(mend.changes))
        self._outlet.tell_mend(finding, self._run.step)
