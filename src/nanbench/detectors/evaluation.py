"""A model whose output is NaN in evaluation, where no backward pass would show it."""

import math
from dataclasses import dataclass
from weakref import WeakKeyDictionary, WeakSet

from nanbench.capture import events
from nanbench.capture.tape import Node, Output
from nanbench.detectors.detector import Detector, Run
from nanbench.detectors.failure import Failure
from nanbench.diagnosis.diagnosed import DiagnosedFailure
from nanbench.diagnosis.triage import Triage
from nanbench.torch_compat.nested import scalar

_HANDLING = frozenset(
    "nan_to_num nan_to_num_ nanmean nansum where masked_fill masked_fill_ masked_select __getitem__".split()  # noqa: SIM905
)


@dataclass(frozen=True)
class FailedOutput(Failure):
    """A model in evaluation gave an output that is not finite."""

    spoils_update = False
    output: Output

    @property
    def calls(self) -> list[Node]:
        return [node for node in self.output.node.ancestry() if node.is_model_call]

    def diagnose(self, triage: Triage) -> DiagnosedFailure:
        return triage.of_output(self.output, "output")


class Evaluation(Detector):
    """NaN in a few places may be padding, so it counts only if it reaches a number that the script reads."""

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._spoilt: WeakKeyDictionary[Node, int] = WeakKeyDictionary()  # calls, each with the place of that output
        self._handled: WeakSet[Node] = WeakSet()
        self._suspect: FailedOutput | None = None

    def hear(self, event: events.Event) -> None:
        if isinstance(event, events.SpoiltOutput):
            self._note(event)
        elif isinstance(event, events.Read) and self._spoilt:
            self._read(event)
        elif isinstance(event, events.BackwardStarts) and self._suspect:
            self._handled.update(event.backward.calls)  # the pass itself will show whether it matters
        if self._suspect and isinstance(event, events.NewPass | events.BackwardStarts | events.Exit):
            if not (self._suspect.output.node in self._handled or self._suspect.output.node.expired):
                self.run.tell(self._suspect)
            self._suspect = None

    def _note(self, event: events.SpoiltOutput) -> None:
        node = event.output.node
        self._spoilt.setdefault(node, event.output.place)
        is_trained = any(weight.requires_grad for module in node.modules for weight in module.parameters())
        if event.has_whole_row and is_trained and not (node.training or node.autocast.gradients):
            self._suspect = self._suspect or FailedOutput(event.output, step=event.step).waiting()

    def _read(self, read: events.Read) -> None:
        nodes = read.output.node.ancestry()
        spoilt = [node for node in nodes if node in self._spoilt]
        if scalar(read.value.reshape(())) < math.inf:
            if any(node.name in _HANDLING for node in nodes):
                self._handled.update(spoilt)
        elif spoilt and not any(node.training and node.autocast.gradients for node in nodes if node.has_weights):
            self._handled.discard(spoilt[0])
            self._suspect = self._suspect or FailedOutput(Output(spoilt[0], self._spoilt[spoilt[0]])).waiting()
