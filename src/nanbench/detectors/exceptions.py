"""An exception that a non-finite value, a dtype's limit or its rounding has caused."""

from dataclasses import dataclass, replace

from nanbench.capture import events
from nanbench.capture.backward import BackwardStart
from nanbench.capture.tape import Node
from nanbench.detectors.detector import Detector, Run
from nanbench.detectors.failure import Failure
from nanbench.detectors.inaccuracy import Inaccuracy
from nanbench.diagnosis.diagnosed import DiagnosedFailure
from nanbench.diagnosis.line_edits import lines_in_fp32
from nanbench.diagnosis.replaying import Replay
from nanbench.diagnosis.triage import Triage
from nanbench.tracing.exceptions import DEVICE_ASSERTION, first_line, shows_a_failure, symptom_of
from nanbench.tracing.observer import Observer

_LONGEST_CHAIN = 16


@dataclass(frozen=True)
class FailedCall(Failure):
    """Only the error's words are kept: its traceback would hold every tensor of a step that ran out of memory."""

    spoils_update = False
    words: str
    call: Node
    place: int | None
    backward: BackwardStart | None

    @property
    def calls(self) -> list[Node]:
        return [node for node in self.call.ancestry() if node.is_model_call]

    def diagnose(self, triage: Triage) -> DiagnosedFailure | None:
        """One that does not come again from a non-finite value, or from rounding, is none of ours."""
        replay = triage.replay_of(self.call, self.place, self.backward)
        search = triage.search(replay, 1)
        if search.found or search.precision == "fp32":
            return search.found
        return self._of_rounding(replace(triage, precision=search.precision, recent_calls=self.calls), replay)

    def _of_rounding(self, triage: Triage, replay: Replay) -> DiagnosedFailure | None:
        detector = Inaccuracy(Run(is_shadowed=True))
        observer = Observer(detector.observe, shadowed=True)
        with triage.opened(replay, 1) as rerun:
            rerun = replace(rerun, symptom=symptom_of(self.words))
            if rerun.trial().failed and rerun.in_fp32.trial().passed:
                replace(rerun, loss_fn=observer.observing()(rerun.loss_fn)).trial()
            if detector.mismatch:
                found = detector.mismatch.diagnose(triage)
                edit = lines_in_fp32(replay, rerun, found.diagnosis.location)
                return found.with_edit(edit).with_sentence(f"That raises {self.words}")
        return None


class Exceptions(Detector):
    """This looks at each exception that a model raises, or that ends the script."""

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._last: tuple[int, FailedCall] | None = None  # by the error's id. The script may catch it, and go on

    def hear(self, event: events.Event) -> None:
        if isinstance(event, events.Raised):
            failure = FailedCall(first_line(event.error), event.call, event.place, event.backward)
            self._last = id(event.error), failure
            if DEVICE_ASSERTION not in str(event.error) and shows_a_failure(event.error):
                self.run.tell(failure)
        elif isinstance(event, events.BackwardStarts):
            self._last = None
        elif isinstance(event, events.Exit) and event.error:
            self._ended_by(event.error, event)

    def _ended_by(self, error: BaseException, event: events.Exit) -> None:
        if self._last and self._last[0] in _chain_of(error):
            self.run.tell(self._last[1])
        elif event.suspect:
            self.run.tell(FailedCall(first_line(error), *event.suspect, None))
        self._last = None


def _chain_of(error: BaseException | None) -> list[int]:
    chain: list[int] = []
    while error and len(chain) < _LONGEST_CHAIN:
        chain.append(id(error))
        error = error.__cause__ or error.__context__
    return chain
