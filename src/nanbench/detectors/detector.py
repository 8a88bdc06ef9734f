"""What a detector is shown, and what it gives back. None may change the run, or run any of the user's code."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

from torch import Tensor, nn

from nanbench.detectors.history import History
from nanbench.diagnosis.calls import Call
from nanbench.diagnosis.sites import users_line
from nanbench.findings.finding import Kind, Stage


class Place(NamedTuple):
    location: str | None
    op: str | None = None
    module: nn.Module | None = None
    weight: Tensor | None = None  # in place of the module that owns it


@dataclass(frozen=True)
class Notice:
    """A warning, as evidence. Its English is made only when it is told."""

    kind: ClassVar[Kind]
    stage: ClassVar[Stage]
    fails_in_fp32: ClassVar[bool | None] = True
    place: Place

    def explanation(self) -> str:
        raise NotImplementedError

    def advice(self) -> str:
        raise NotImplementedError


@dataclass
class Operation:
    """One of torch's operations in a sampled update, as the script itself runs it."""

    call: Call
    module: nn.Module | None
    result: Any = None
    twins: dict[int, Tensor] = field(default_factory=dict)  # in a shadowed update, what fp32 gives for each output

    @cached_property
    def place(self) -> Place:
        return Place(users_line(), self.call.name, self.module)

    @cached_property
    def outputs(self) -> list[Tensor]:
        return [output for output in self.call.outputs(self.result) if output.numel()]


class Step(NamedTuple):
    optimizer: Any
    number: int  # of this optimizer, with its skipped steps
    location: str | None


class Clipping(NamedTuple):
    norm: Tensor
    limit: float
    scale: Tensor | None  # of a GradScaler that has not unscaled these gradients
    location: str | None


@dataclass
class Run:
    """What the detectors share."""

    tell: Callable[[Notice], None]
    step: int = 1
    history: History = field(default_factory=History)
    told: set[Kind] = field(default_factory=set)
    is_shadowed: bool = False  # whether the sample in hand has fp32 twins
    next_sample: int = 1
    next_shadow: int = 1

    def ask_for_sample(self, after: int = 1, *, shadowed: bool = False) -> None:
        self.next_sample = min(self.next_sample, self.step + after)
        self.next_shadow = min(self.next_shadow, self.step + after) if shadowed else self.next_shadow


class Detector:
    def __init__(self, run: Run) -> None:
        self.run = run

    def observe(self, operation: Operation) -> None:
        """Outside the backward pass of a sampled update."""

    def sampled(self, loss: Tensor | None) -> None:
        """That update's forward pass has ended. Without a loss, the sample was dropped."""

    def before_backward(self, weights: list[Tensor], gradients_left: list[Tensor]) -> None:
        """With the model's weights, and those whose gradients are still non-finite from an earlier pass."""

    def cleared(self, location: str | None) -> None:
        """The script has called `zero_grad`."""

    def clipped(self, clipping: Clipping) -> None:
        pass

    def stepped(self, step: Step) -> None:
        pass

    def updated(self) -> None:
        """The history has one more update."""


def weights_of(optimizer: Any) -> list[Tensor]:
    return [weight for group in optimizer.param_groups for weight in group["params"]]


def number(value: float) -> str:
    return f"{value:,.0f}" if 100 <= abs(value) < 1e7 else f"{value:.3g}"
