"""What becomes of a failure: it is diagnosed, mended if that is asked for, and told."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from weakref import WeakSet

from torch import Tensor

from nanbench.capture import events
from nanbench.capture.events import Event, Reply
from nanbench.capture.ranks import own_rank
from nanbench.capture.tape import Node
from nanbench.detectors.detector import Detector, Run
from nanbench.detectors.failure import Failure, FiniteFailure
from nanbench.detectors.growth import Growing
from nanbench.diagnosis.diagnosed import DiagnosedFailure
from nanbench.diagnosis.incidents import free_folder
from nanbench.diagnosis.triage import Triage
from nanbench.findings.finding import Finding
from nanbench.findings.mends import Mend
from nanbench.monitor.mending import Mender, Trouble
from nanbench.monitor.outlets import Setup
from nanbench.tracing.exceptions import first_line

_ALWAYS_TRACED = 8  # failures of one kind. After those, only the 16th, the 32nd and so on


class Responder:
    """One cause is diagnosed once. While it goes on failing in every update, nothing is run again."""

    def __init__(
        self,
        setup: Setup,
        run: Run,
        detectors: Sequence[Detector],
        triage: Callable[[], Triage],
        trained: Callable[[], list[Tensor]],
    ) -> None:
        self.mender = Mender(setup.outlet, run, self._report, self._replaying, trained) if setup.mends else None
        self.has_open_failure = False
        self.is_replaying = False
        self.is_ending = False  # by itself, so there is nothing to stop or mend
        self.reports = 0
        self._setup = setup
        self._run = run
        self._detectors = detectors
        self._triage = triage
        self._examined: WeakSet[Node] = WeakSet()
        self._counts: Counter[type] = Counter()
        self._told: set[object] = set()
        self._open_origins: set[object] = set()
        self._failed_at: int | None = None  # the last update that an open cause failed
        self._divergence: Finding | None = None  # while it stands

    @property
    def _may_mend(self) -> bool:
        return bool(self.mender and self.mender.may_mend) and not self.is_ending

    def respond(self, failure: Failure, whole_weights: dict[int, Tensor]) -> bool:
        """Returns whether it was a fault, and not a false alarm."""
        if isinstance(failure, FiniteFailure):
            self._warn(failure)
            return True
        if self._is_folded(failure):
            return True
        if not self.would_replay(failure):
            self._counts[type(failure)] += not self._goes_on(failure)
            self._pass_over(failure)
            return True
        with self._replaying() as triage:
            diagnosed = failure.diagnose(replace(triage, step=failure.step, whole_weights=whole_weights))
        if diagnosed is None:
            return False
        self._counts[type(failure)] += 1
        self._examined.update(failure.calls)
        if diagnosed.is_repeat:
            self._fail(failure.step, has_cause=True)
        else:
            self._take_up(failure, self._with_comments(diagnosed), triage)
        return True

    def _is_folded(self, failure: Failure) -> bool:
        """A non-finite value that a detector accounts for is neither traced nor mended."""
        if failure.kind != "nonfinite" or self._run.is_wrecked:
            return False
        if not any(detector.accounts_for(failure) for detector in self._detectors):
            return False
        for told in [each for each in self._run.found if isinstance(each, FiniteFailure)]:
            self._run.found.remove(told)
            self._warn(told)
        if not self.has_open_failure:
            self.describe()
        self._fail(failure.step, has_cause=True)
        return True

    def describe(self) -> None:
        self._setup.outlet.describe(self._run.history.course())

    def _tell(self, finding: Finding) -> None:
        self.reports += 1
        self.describe()
        self._setup.outlet.tell(finding)

    def would_replay(self, failure: Failure) -> bool:
        if isinstance(failure, FiniteFailure) or self._run.is_wrecked or self._goes_on(failure):
            return False
        if any(call in self._examined for call in failure.calls):
            return False
        count = self._counts[type(failure)] + 1
        is_due = count <= _ALWAYS_TRACED or count & (count - 1) == 0
        return is_due or (self._may_mend and not self.has_open_failure)

    def _goes_on(self, failure: Failure) -> bool:
        return self._failed_at is not None and failure.step - self._failed_at <= 1 and bool(failure.calls)

    def _pass_over(self, failure: Failure) -> None:
        if self._goes_on(failure):
            self._fail(failure.step, has_cause=True)
        elif self.mender and failure.spoils_update and any(call in self._examined for call in failure.calls):
            self.mender.fails_again()

    @contextmanager
    def _replaying(self) -> Iterator[Triage]:
        self.is_replaying = True
        try:
            yield replace(self._triage(), is_for_mending=self._may_mend, known_origins=self._open_origins)
        finally:
            self.is_replaying = False

    def _with_comments(self, diagnosed: DiagnosedFailure) -> DiagnosedFailure:
        modules = dict(diagnosed.models.whole.named_modules()) if diagnosed.models else {}
        module = modules.get(diagnosed.diagnosis.module or "")
        for detector in self._detectors:
            sentence = detector.comment_on(diagnosed.diagnosis, module)
            if sentence:
                diagnosed = diagnosed.with_sentence(sentence)
        return diagnosed

    def _take_up(self, failure: Failure, diagnosed: DiagnosedFailure, triage: Triage) -> None:
        calls = [*failure.calls, *triage.recent_calls] if diagnosed.attribute else failure.calls
        trouble = Trouble(failure.step, diagnosed, calls, self._save_incident(failure.step, diagnosed))
        if self.mender and self._may_mend and diagnosed.kind == "nonfinite":
            self.mender.add(trouble)
        else:
            self._report(trouble, None)

    def _warn(self, failure: FiniteFailure) -> None:
        if self.has_open_failure or self._run.is_wrecked:
            return
        diagnosed = failure.diagnose(self._triage())
        finding = diagnosed.to_finding(failure.step)
        if finding.identity not in self._told:
            self._told.add(finding.identity)
            with self._replaying() as triage:
                finding = failure.with_remedy(diagnosed, triage).to_finding(failure.step)
            self._tell(finding)
            if finding.kind == "diverged":
                self._divergence = finding
        if self.mender and isinstance(failure, Growing) and failure.climb.is_attention:
            self.mender.clipper.follow(failure.climb, finding)

    def _withdraw(self, divergence: Finding) -> None:
        """The loss has come back. It may still diverge later, which is then told anew."""
        self._divergence = None
        self._told.discard(divergence.identity)
        reason = (
            f"The loss was back at its earlier level by update {self._run.step}. "
            f"The finding of divergence at update {divergence.step} is withdrawn."
        )
        self._setup.outlet.withdraw(divergence, reason)

    def _is_only_a_consequence(self, diagnosed: DiagnosedFailure) -> bool:
        return self.has_open_failure and (diagnosed.follows or diagnosed.diagnosis.phase is None)

    def _save_incident(self, step: int, diagnosed: DiagnosedFailure) -> str | None:
        """Call it before a mend changes the model."""
        setup = self._setup
        finding = diagnosed.to_finding(step)
        is_known = any(replace(finding, was_mended=either).identity in self._told for either in (False, True))
        if not diagnosed.incident or is_known or self._is_only_a_consequence(diagnosed):
            return None
        folder = free_folder(setup.incidents, step, setup.most_incidents)
        if folder is None:
            return None
        facts = {"step": step, "spoilt": finding.diagnosis.spoilt, "rank": finding.rank}
        was_run = finding.diagnosis.replay != "could_not_run"
        try:
            diagnosed.incident.save(folder, facts, finding.diagnosis if was_run else None)
        except Exception as error:
            setup.outlet.note(f"the failing step could not be saved ({first_line(error)}).")
            return None
        return f"{setup.incidents.name}/{folder.name}"

    def _report(self, trouble: Trouble, mend: Mend | None) -> None:
        diagnosed = trouble.diagnosed
        finding = replace(diagnosed.to_finding(trouble.step), incident=trouble.incident)
        if mend:
            words = mend.words(is_precisions_fault=finding.diagnosis.fails_in_fp32 is False)
            finding = replace(finding, mended=words, was_mended=bool(mend.changes))
        if not self._is_only_a_consequence(diagnosed):
            self._told.update([finding.identity] if finding.has_cause else [])
            self._tell(finding)
        if not (mend and mend.has_worked) and finding.is_failure:
            self._open_origins.update([diagnosed.origin] if diagnosed.origin else [])
            self._fail(trouble.step, has_cause=finding.has_cause, is_of_training=finding.stage != "evaluation")

    def _fail(self, step: int, *, has_cause: bool, is_of_training: bool = True) -> None:
        if has_cause:
            self.has_open_failure = True
            self._failed_at = step if is_of_training else self._failed_at
        # Another rank may be about to give the cause, and must not be ended before it has.
        if has_cause or own_rank() is None or self._setup.model is not None:
            self._setup.outlet.fail(step, is_ending=self.is_ending)

    def begin_update(self) -> None:
        if self.mender:
            self.mender.begin_update()

    def after_step(self) -> None:
        if self.mender:
            self.mender.clipper.after_step()

    def end_update(self) -> None:
        if self._divergence and not self._run.history.has_diverged:
            self._withdraw(self._divergence)
        if self.mender:
            self.mender.end_update()

    def after(self, event: Event) -> Reply | None:
        """Mends what waits for this moment, and says how the call that sent the event is to go on."""
        if isinstance(event, events.Exit) and self.reports:
            self.describe()
        if self.mender is None:
            return None
        if isinstance(event, events.Exit):
            self.mender.give_up()
        return self.mender.after(event)
