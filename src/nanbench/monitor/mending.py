"""When --mend acts: at a moment that is safe, and on every rank together."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from torch import Tensor, nn

from nanbench.capture import events
from nanbench.capture.backward import BackwardPass
from nanbench.capture.events import Event, Reply
from nanbench.capture.ranks import Ranks, own_rank
from nanbench.capture.tape import Node
from nanbench.detectors.detector import Run
from nanbench.detectors.observations import weights_of
from nanbench.diagnosis.diagnosed import DiagnosedFailure
from nanbench.diagnosis.triage import Triage
from nanbench.findings.ledger import Tally
from nanbench.findings.mends import Mend
from nanbench.monitor.clipping import Clipper
from nanbench.monitor.outlets import Outlet
from nanbench.monitor.recovery import Recovery
from nanbench.remedies.changes import Change
from nanbench.remedies.plans import Budget, Plan
from nanbench.remedies.writer import Writer
from nanbench.torch_compat.collectives import is_distributed
from nanbench.tracing.models import Models
from nanbench.tracing.snapshot import Snapshot
from nanbench.tracing.state import named_state, values_of

_NO_PLAN = "no remedy that can be applied to a live run works. The code must change"
_ALONE = "the other ranks have not failed with this one, and cannot change with it"


class Trouble(NamedTuple):
    """This is a diagnosed failure that waits to be mended and told."""

    step: int
    diagnosed: DiagnosedFailure
    calls: list[Node]
    incident: str | None


class Mender:
    """It decides, and its `writer` writes."""

    def __init__(
        self,
        outlet: Outlet,
        run: Run,
        report: Callable[[Trouble, Mend | None], None],
        replaying: Callable[[], AbstractContextManager[Triage]],
        trained: Callable[[], list[Tensor]],
    ) -> None:
        self.writer = Writer()
        self.recovery = Recovery(run)
        self.clipper = Clipper(outlet, run, self.writer, self._take_changes, replaying, trained)
        self._outlet = outlet
        self._run = run
        self._report = report
        self._budget = Budget()
        self._troubles: list[Trouble] = []
        self._tallies: dict[Change, Tally] = {}
        # What each model held at the start of the update in hand, with its mode.
        self._starts: WeakKeyDictionary[nn.Module, tuple[bool, Snapshot]] = WeakKeyDictionary()
        self._has_update_ended = False
        self._fails_again = False

    @property
    def may_mend(self) -> bool:
        return not (self._budget.is_spent or self._run.is_wrecked)

    def add(self, trouble: Trouble) -> None:
        self._troubles.append(trouble)

    def fails_again(self) -> None:
        """The pass in hand goes through a call whose failure was mended before it."""
        self._fails_again = True

    def begin_update(self) -> None:
        self.writer.begin_update()

    def end_update(self) -> None:
        self._has_update_ended = True

    def give_up(self) -> None:
        """The run is over, so what still waits is only told."""
        while self._troubles:
            self._report(self._troubles.pop(0), None)
        self._outlet.tally(list(self._tallies.values()))

    def after(self, event: Event) -> Reply | None:
        match event:
            case events.Forward(call=Node() as call) if call.snapshot:
                self._remember(call, call.snapshot)
            case events.BackwardStarts():
                if not self.writer.is_backward_outside:
                    return None
                return Reply.LEAVE_AUTOCAST
            case events.Backward(backward):
                self._after_backward(backward)
            case events.StepStarts(optimizer):
                return self._before_step(optimizer)
            case events.Raised(call=call, backward=backward) if self._troubles:
                if self._settle() and call.is_model_call and not backward:
                    return Reply.CALL_AGAIN
                return None
            case events.NewPass() | events.Step() if self._troubles:
                self._settle()
        return None

    def _remember(self, call: Node, snapshot: Snapshot) -> None:
        if self._has_update_ended:
            self._starts.clear()
            self._has_update_ended = False
        if call.has_weights or not call.autocast.gradients or snapshot.nbytes:
            module = call.modules[0]
            if module not in self._starts or self._starts[module][0] != call.training:
                self._starts[module] = call.training, snapshot

    def _settle(self) -> bool:
        """Mends outside a backward pass. Returns whether every trouble was mended."""
        calls = [call for trouble in self._troubles for call in trouble.calls]
        if is_distributed() and any(call.ranks or call.autocast.gradients for call in calls):
            self._put_back(calls)  # the rest waits for a pass that all ranks take
            return False
        return self._mend_each(None)

    def _after_backward(self, backward: BackwardPass) -> None:
        fails_again = self._fails_again
        self._fails_again = False
        if self.may_mend:
            self.clipper.after_backward(backward)
        if backward.ranks:
            self._mend_together(backward, backward.ranks)
        elif not is_distributed():  # otherwise, the pass that joins the ranks is still to come
            self._mend_each(list(backward.weights))
            if fails_again:
                self._drop(backward.weights)
                self._take_changes()

    def _before_step(self, optimizer: Any) -> Reply | None:
        if self._troubles and not is_distributed():
            self._mend_each(weights_of(optimizer))
        if not self.writer.is_dropping:
            return None
        self._drop(weights_of(optimizer))  # later micro-batches have written too
        self._take_changes()
        return Reply.DROP_STEP

    def _mend_each(self, weights: list[Tensor] | None) -> bool:
        """With `weights`, there is an update to drop."""
        have_all_worked = True
        while self._troubles:
            trouble = self._troubles.pop(0)
            models = trouble.diagnosed.models or Models([], among=[])
            mend = (
                Mend(obstacle=_ALONE)
                if is_distributed()
                else self._mend(trouble.diagnosed.plan, models, [trouble], weights)
            )
            have_all_worked &= mend.has_worked
            self._report(trouble, mend)
        return have_all_worked

    def _mend_together(self, backward: BackwardPass, ranks: Ranks) -> None:
        """The first rank with a plan leads. If no rank found a cause, the update is only dropped."""
        if not ranks.anywhere(bool(self._troubles or self.clipper.factors)):
            return
        with_cause = [each.diagnosed for each in self._troubles if each.diagnosed.diagnosis.phase]
        plan = next((each.plan.to_dict() for each in with_cause if each.plan), None)
        own = {"failed": bool(self._troubles), "has_cause": bool(with_cause), "plan": plan}
        everyones = ranks.everyones(own | {"factors": self.clipper.shared_factors()})
        self.clipper.agree_on([each["factors"] for each in everyones], backward)
        if any(each["failed"] for each in everyones):
            plans = [Plan.from_dict(each["plan"]) for each in everyones if each["plan"]]
            agreed = plans[0] if plans else None
            if not plans and not any(each["has_cause"] for each in everyones):
                agreed = Plan()
            models = Models(module for call in backward.calls for module in call.modules)
            troubles = self._troubles
            self._troubles = []
            mend = self._mend(agreed, models, troubles, list(backward.weights))
            for trouble in troubles:
                self._report(trouble, mend)

    def _mend(self, plan: Plan | None, models: Models, troubles: list[Trouble], weights: list[Tensor] | None) -> Mend:
        if plan is None:
            return Mend(obstacle=_NO_PLAN)
        refusal = self._budget.refusal(plan, self._run.step)
        if refusal:
            return Mend(obstacle=refusal)
        self.writer.carry_out(plan, models)
        self._put_back([call for trouble in troubles for call in trouble.calls])
        if any(trouble.diagnosed.attribute for trouble in troubles):  # this update began with it spoilt
            self._starts.clear()
        if weights is not None:
            self._drop(weights)
        state = named_state(models.whole).items()
        spoilt = next((name for name, tensor in state if values_of(tensor).isnan().any()), None)
        return Mend(self._take_changes(), spoilt and f"{models.split(spoilt)[1]} is still not finite")

    def _put_back(self, calls: list[Node]) -> None:
        latest_first = sorted(calls, key=lambda call: -call.serial)
        self.writer.restore(call.snapshot for call in latest_first if call.snapshot)

    def _drop(self, weights: Iterable[Tensor]) -> None:
        self.writer.drop_update(weights)
        self.writer.restore(snapshot for _, snapshot in list(self._starts.values())[::-1])

    def _take_changes(self) -> list[Change]:
        """Every write passes through here, and is counted in the findings."""
        changes = self.writer.take_changes()
        step = self._run.step
        for change in changes:
            self.recovery.note_mend()
            remedy = change.remedy.to_dict() if change.remedy else None
            known = self._tallies.get(change)
            if known is None:
                self._tallies[change] = Tally(change.action, change.target, remedy, own_rank(), step, step, 1)
                self._outlet.tally([self._tallies[change]])
            elif known.last_step != step:
                self._tallies[change] = replace(known, last_step=step, updates=known.updates + 1)
        return changes
