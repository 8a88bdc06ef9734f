"""What a training script does, as the monitor hears of it. The command and `Watch` both send these."""

from collections.abc import Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, Protocol

from torch import Tensor

from nanbench.capture.backward import BackwardPass, BackwardStart
from nanbench.capture.tape import Node, Output


@dataclass(frozen=True)
class NewPass:
    """A module is about to be called on nothing that a model made. So the script has left its last loss behind."""


@dataclass(frozen=True)
class Forward:
    """An outermost module is about to be called."""

    weights: Iterable[Tensor]
    input_size: int  # in elements
    call: Node | None = None
    has_gradients: bool = True
    is_compiled: bool = False
    step: int | None = None  # where the sender counts the updates itself


@dataclass(frozen=True)
class BackwardStarts:
    """The forward pass has ended, and its graph is still open."""

    backward: BackwardPass


@dataclass(frozen=True)
class Backward:
    """The backward pass has been queued."""

    backward: BackwardPass


@dataclass(frozen=True)
class Clip:
    """The gradients have been clipped by their norm."""

    norm: Tensor
    limit: float
    scale: Tensor | None  # of a GradScaler that has not unscaled these gradients
    location: str | None


@dataclass(frozen=True)
class StepStarts:
    """An optimizer is about to step."""

    optimizer: Any
    is_guarded: bool  # the step is skipped if a gradient is not finite
    scale: Tensor | None = None  # of the GradScaler that takes this step


@dataclass(frozen=True)
class Step:
    """An optimizer has stepped, or its step was skipped."""

    optimizer: Any
    location: str | None


@dataclass(frozen=True)
class ZeroGrad:
    """The gradients are about to be cleared."""

    optimizer: Any | None
    location: str | None


@dataclass(frozen=True)
class Evaluated:
    """A model has given an output outside training, so no backward pass may show a fault in it."""

    output: Output
    value: Tensor


@dataclass(frozen=True)
class SpoiltOutput:
    """The numbers of an `Evaluated` have arrived, and it holds a NaN or an infinity. The monitor sends this itself."""

    output: Output
    has_whole_row: bool  # of NaN
    step: int


@dataclass(frozen=True)
class Read:
    """The script reads a single number that came from a model."""

    output: Output
    value: Tensor


@dataclass(frozen=True)
class Raised:
    """A call has raised an exception. The script may yet catch it."""

    error: BaseException
    call: Node
    place: int | None = None  # of the call's output, if what raised was a later reader of that
    backward: BackwardStart | None = None


@dataclass(frozen=True)
class NewOptimizer:
    """An optimizer has been made."""

    optimizer: Any


@dataclass(frozen=True)
class Saved:
    """The script has written a checkpoint."""

    path: str


@dataclass(frozen=True)
class Exit:
    """The run is over."""

    error: BaseException | None = None  # that ended it
    suspect: Output | None = None  # a non-finite value that was at hand when that was raised


Event = (Forward | BackwardStarts | Backward | Clip | StepStarts | Step | ZeroGrad | Evaluated | Read | Raised) | (
    SpoiltOutput | NewPass | NewOptimizer | Saved | Exit
)


class Reply(Enum):
    """This is how --mend steers the call that an event came from."""

    DROP_STEP = auto()
    CALL_AGAIN = auto()
    LEAVE_AUTOCAST = auto()


class Listener(Protocol):
    """This is all that the capture knows of the monitor."""

    def handle(self, event: Event) -> Reply | None: ...

    def observing(self, *, modules: bool = True) -> AbstractContextManager[None]:
        """The script's operations run inside this, so that a sample can see them."""

    def unobserved(self) -> AbstractContextManager[object]:
        """Compiled code runs inside this."""

    def note(self, text: str) -> None:
        """Tells the user what could not be watched."""

    @property
    def is_replaying(self) -> bool: ...

    @property
    def is_dropping(self) -> bool: ...
