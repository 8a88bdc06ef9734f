"""What the monitor has measured of an update, as the detectors are shown it."""

from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, NamedTuple

from torch import Tensor

from nanbench.capture.backward import BackwardPass

VANISHED_SCALE = 2**-64  # the fault that sank it has been told, and all is skipped since


class State(Enum):
    """An update is open until it overflows under a loss scale, fails, or ends."""

    OPEN = auto()
    SKIPPED = auto()
    FAILED = auto()
    ENDED = auto()  # though a second optimizer may still step on the same gradients


class MeasuredClip(NamedTuple):
    """This is one clipping of the gradients, once its numbers have arrived."""

    step: int
    norm: float
    limit: float
    scale: float | None  # of a GradScaler that has not unscaled these gradients
    dtype: Any
    location: str | None
    were_finite: bool  # the gradients, after the backward pass


@dataclass
class Update:
    """This is the update in hand. Only the monitor changes it."""

    state: State = State.OPEN
    is_clean: bool = True  # it was never skipped or failed, and met no gradient that an earlier one had spoilt
    passes: int = 0
    skipped: BackwardPass | None = None  # the pass that overflowed under a loss scale


class MeasuredPass(NamedTuple):
    """This is one backward pass that has run."""

    backward: BackwardPass
    loss: float  # without the scale
    scale: float | None
    norms: list[float]  # of each gradient, with the scale
    gradients: list[Tensor]
    bad: list[Tensor]  # the weights whose gradients it made non-finite
    has_spoilt_buffers: bool

    @property
    def is_skip(self) -> bool:
        return self.scale is not None and (bool(self.bad) or self.scale < VANISHED_SCALE)


class Stepped(NamedTuple):
    """This is one step of an optimizer, taken or skipped."""

    optimizer: Any
    number: int  # of this optimizer, with its skipped steps
    location: str | None


def weights_of(optimizer: Any) -> list[Tensor]:
    return [weight for group in optimizer.param_groups for weight in group["params"]]
