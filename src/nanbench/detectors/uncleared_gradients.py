"""Gradients that are never cleared, or not after a skipped update."""

import ast
import linecache
from contextlib import suppress
from dataclasses import dataclass
from weakref import WeakKeyDictionary

from torch import Tensor

from nanbench.capture import events
from nanbench.detectors.detector import Detector, Run
from nanbench.detectors.failure import FiniteFailure
from nanbench.detectors.observations import Stepped, weights_of
from nanbench.tracing.operations import Place
from nanbench.tracing.state import values_of

_STEPS_CHECKED = 4
_SKIPS_IN_A_ROW = 2


@dataclass(frozen=True)
class NotCleared(FiniteFailure):
    """A backward pass adds to the gradients of an earlier update."""

    kind = "lost_update"
    stage = "backward"
    after_skip: bool

    def explanation(self) -> str:
        if self.after_skip:
            return (
                "The gradients were not cleared after a skipped update: .grad held an Inf or NaN before the backward "
                "pass began. Each pass adds to it, so every later update is skipped too."
            )
        return "The gradients are never cleared, so each step uses the sum of all earlier gradients."

    def advice(self) -> str:
        return "Call optimizer.zero_grad() after every update, whether it was taken or skipped."


def _condition_around(location: str) -> str:
    """Returns the line of the `if` that guards this one, which is the line to change."""
    file, _, line = location.rpartition(":")
    with suppress(SyntaxError):
        tests = [node for node in ast.walk(ast.parse("".join(linecache.getlines(file)))) if isinstance(node, ast.If)]
        around = (node.lineno for node in tests if node.lineno <= int(line) <= (node.end_lineno or 0))
        return f"{file}:{max(around, default=line)}"
    return location


class UnclearedGradients(Detector):
    """This checks before a backward pass that the last update's gradients are gone."""

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._has_cleared = False
        self._cleared_at: str | None = None
        self._left: set[int] = set()  # non-finite at the start of every backward pass since the last step
        self._skips = 0
        self._is_first_pass = True
        self._never_cleared: WeakKeyDictionary[object, int] = WeakKeyDictionary()  # by optimizer, its steps so far

    def hear(self, event: events.Event) -> None:
        if isinstance(event, events.ZeroGrad):
            self._has_cleared = True
            self._cleared_at = event.location

    def before_backward(self, weights: list[Tensor], gradients_left: list[Tensor]) -> None:
        if self._is_first_pass:
            self._left = set(map(id, gradients_left))
            self._is_first_pass = False
        for optimizer in list(self._never_cleared):
            own = set(map(id, weights_of(optimizer)))  # master weights are written, and need no clearing
            gradients = [weight.grad for weight in weights if id(weight) in own and weight.grad is not None]
            if self._has_cleared or not any(values_of(gradient).any() for gradient in gradients):
                del self._never_cleared[optimizer]

    def stepped(self, step: Stepped) -> None:
        is_left = bool(self._left) and not self._left.isdisjoint(map(id, weights_of(step.optimizer)))
        self._skips = self._skips + 1 if is_left else 0
        self._is_first_pass = True
        self._left = set()
        if self._skips == _SKIPS_IN_A_ROW and self._cleared_at:
            self.run.tell(NotCleared(Place(_condition_around(self._cleared_at), "zero_grad"), after_skip=True))
        if step.number == 1 and not self._has_cleared:
            self._never_cleared[step.optimizer] = 0
        elif step.number == _STEPS_CHECKED and self._never_cleared.pop(step.optimizer, None) is not None:
            self.run.tell(NotCleared(Place(step.location, "zero_grad"), after_skip=False))
