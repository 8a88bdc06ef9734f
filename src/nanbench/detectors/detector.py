"""What a detector is shown. None may change the run, or run any of the user's code."""

from dataclasses import dataclass, field, replace

from torch import Tensor, nn

from nanbench.capture.events import Event
from nanbench.capture.provenance import Provenance
from nanbench.detectors.failure import Failure
from nanbench.detectors.history import History
from nanbench.detectors.observations import MeasuredClip, MeasuredPass, Stepped, Update
from nanbench.findings.diagnosis import Diagnosis
from nanbench.findings.finding import Kind
from nanbench.tracing.operations import Operation


@dataclass
class Run:
    """This is the training of one model, as its detectors share it."""

    provenance: Provenance = field(default_factory=Provenance)
    step: int = 1
    update: Update = field(default_factory=Update)
    history: History = field(default_factory=History)
    found: list[Failure] = field(default_factory=list)  # those that still wait for a response
    told: set[Kind] = field(default_factory=set)
    is_wrecked: bool = False  # the weights are not finite, so every failure only follows from that
    is_shadowed: bool = False  # whether the sample in hand has fp32 twins
    next_sample: int = 1
    next_shadow: int = 1

    def tell(self, failure: Failure) -> None:
        self.told.add(failure.kind)
        self.found.append(replace(failure, step=failure.step or self.step))

    def ask_for_sample(self, after: int = 1, *, shadowed: bool = False) -> None:
        self.next_sample = min(self.next_sample, self.step + after)
        if shadowed:
            self.next_shadow = min(self.next_shadow, self.step + after)


class Detector:
    """A subclass overrides what it needs, and calls `run.tell`. It is found by being in this folder."""

    follows_backward = False  # whether it wants the backward pass of a sampled update in fp16

    def __init__(self, run: Run) -> None:
        self.run = run

    def hear(self, event: Event) -> None:
        """It gets each event as the script sent it."""

    def observe(self, operation: Operation) -> None:
        """It gets each operation outside the backward pass of a sampled update."""

    def observe_backward(self, operation: Operation) -> None:
        """It gets each operation of that backward pass, if it `follows_backward`."""

    def sampled(self, loss: Tensor | None) -> None:
        """That update's forward pass has ended. Without a loss, the sample was dropped."""

    def before_backward(self, weights: list[Tensor], gradients_left: list[Tensor]) -> None:
        """It gets the model's weights, and those whose gradients are still non-finite from an earlier pass."""

    def measured(self, measured: MeasuredPass) -> None:
        """A backward pass has run, and the script has not touched its gradients yet."""

    def clipped(self, clip: MeasuredClip) -> None:
        """The gradients have been clipped by their norm."""

    def stepped(self, step: Stepped) -> None:
        """An optimizer has stepped, or was skipped."""

    def weights_spoilt(self, step: Stepped, weights: list[Tensor]) -> None:
        """These weights are not finite after a step, though the backward pass gave finite gradients."""

    def updated(self) -> None:
        """The history has one more update."""

    def accounts_for(self, failure: Failure) -> bool:
        """It may claim a non-finite value as the mere end of a trouble that it tells itself."""
        return False

    def comment_on(self, diagnosis: Diagnosis, module: nn.Module | None) -> str | None:
        """It may add a sentence to the explanation of a non-finite value."""
