"""What the command does about each failure and warning: it tells it, and under `--mend` acts on it."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor, nn

from nanbench.detectors.detector import Notice
from nanbench.detectors.growth import Growing
from nanbench.diagnosis.snapshot import Snapshot
from nanbench.diagnosis.state import values_of
from nanbench.findings.page import Curves
from nanbench.monitor.clipping import LIMIT, ScoreClipper, as_rows, master_of
from nanbench.monitor.inquiry import Case
from nanbench.monitor.launching import Options
from nanbench.monitor.mending import ALONE, Mend, Mender, Plan
from nanbench.monitor.models import Models
from nanbench.monitor.monitor import Monitor
from nanbench.monitor.notices import case_of_notice
from nanbench.monitor.ranks import Ranks
from nanbench.monitor.reporting import Reporter
from nanbench.monitor.roots import Root
from nanbench.monitor.tape import Node
from nanbench.precision.collectives import is_distributed

_CLIPPING = Mend(
    True,
    f"From now on, a head whose logits pass {LIMIT} has its query and key weights scaled back. "
    "Only weights change, so checkpoints stay plain.",
)
_CANNOT_CLIP = Mend(False, "Nothing was altered: the weights behind these scores could not be found.")


class _Trouble(NamedTuple):
    step: int
    case: Case
    calls: list[Node]
    incident: str | None


class Responder:
    def __init__(self, options: Options, monitor: Monitor, trained: Callable[[], list[Tensor]]) -> None:
        self.options, self._monitor, self._trained = options, monitor, trained
        self.reporter, self.mender = Reporter(options), Mender()
        self.troubles: list[_Trouble] = []  # under --mend, those that wait for a safe moment
        self.is_dropping = False
        self._is_mending = options.mend
        self._starts: dict[nn.Module, tuple[bool, Snapshot]] = {}  # of the update in hand, with each model's mode
        self._is_pass_bad = self._has_ended = False
        self._clipper = ScoreClipper(monitor.run)
        self._growing: list[tuple[int, Case]] = []
        self._factors: dict[int, list[float]] = {}  # by a weight's place, for each of its rows
        self._scalings: list[tuple[Tensor, Tensor]] = []
        self._is_clipping = False
        self._names: dict[nn.Module | None, str] = {}
        if options.mend:
            monitor.growth.on_attention = self._clipper.note

    @property
    def could_mend(self) -> bool:
        return self._is_mending and not (self.mender.has_given_up or self.reporter.has_open_failure)

    def begin_ending(self) -> None:
        """The run is ending by itself, so there is nothing to stop or mend."""
        self._is_mending, self.reporter.is_ending = False, True

    def remember(self, call: Node) -> None:
        if self._is_mending and call.snapshot:
            if self._has_ended:
                self._starts, self._has_ended = {}, False
            if self._starts.get(call.modules[0], (None,))[0] != call.training:
                self._starts[call.modules[0]] = call.training, call.snapshot

    def begin_update(self) -> None:
        self.is_dropping = False

    def end_update(self) -> None:
        self._has_ended = True

    def add(self, step: int, case: Case, calls: list[Node]) -> None:
        if self._monitor.divergence.has_blown_up and case.diagnosis.fails_in_fp32:  # where it overflows is chance
            self.reporter.fail(step)
            return
        case = self._with_climb(case)
        incident = self.reporter.save_incident(step, case)
        if self.could_mend and case.kind == "nonfinite":
            self.troubles.append(_Trouble(step, case, calls, incident))
            self._is_pass_bad = True
        else:
            self.reporter.report(step, case, None, incident)
            self.draw()

    def _with_climb(self, case: Case) -> Case:
        diagnosis = case.diagnosis
        module = case.models and dict(case.models.whole.named_modules()).get(diagnosis.module or "")
        if not (climb := self._monitor.growth.climb_to(diagnosis.location, module)):
            return case
        return replace(case, diagnosis=replace(diagnosis, explanation=f"{diagnosis.explanation} {climb.words()}"))

    def failed_again(self, root: Root) -> None:
        """Its loss was read, and looked into, before its backward pass."""
        self._is_pass_bad = self._is_mending and not self.reporter.has_open_failure

    def settle(self) -> bool:
        """Outside a backward pass that all ranks take. Returns whether every trouble was mended."""
        self._is_pass_bad = False
        if is_distributed() and any(
            call.ranks or call.regions.gradients for each in self.troubles for call in each.calls
        ):
            self._put_back([call for each in self.troubles for call in each.calls])
            return False
        return self._mend_each(None)

    def after_backward(self, root: Root, weights: list[Tensor], ranks: Ranks | None) -> None:
        if not self.options.mend:
            return
        is_bad, self._is_pass_bad = self._is_pass_bad, False
        if ranks and ranks.anywhere(bool(self.troubles or self._factors)):
            plans = (Plan.of(each.case) for each in self.troubles if each.case.diagnosis.phase)
            plan = next(filter(None, plans), None)
            own = {
                "plan": plan and plan.to_dict(),
                "has_cause": any(each.case.diagnosis.phase for each in self.troubles),
            }
            everyones = ranks.everyones(own | {"failed": bool(self.troubles), "factors": self._factors})
            self._factors = _smallest([each["factors"] for each in everyones])
            is_bad = any(each["failed"] for each in everyones) and self._mend_together(everyones, root)
        elif is_distributed() and not ranks:  # the pass that joins the ranks is still to come
            is_bad = False
        elif self.troubles:
            is_bad = self._mend_each(None)
        self._scalings += self._masters(weights)
        if is_bad:
            self._drop(weights)

    def _mend_together(self, everyones: list[dict[str, object]], root: Root) -> bool:
        """The first rank with a plan leads. If no rank found a cause, the update is only dropped."""
        plans = [Plan.from_dict(stored) for each in everyones if isinstance(stored := each["plan"], dict)]
        plan = plans[0] if plans else None if any(each["has_cause"] for each in everyones) else Plan()
        models = Models(module for call in root.calls for module in call.modules)
        self.mender.note_trouble(step := self._monitor.run.step, self._monitor.run.history)
        return self._mend_each(mend := self.mender.carry_out(plan, step, models)) and mend.done

    def _mend_each(self, shared: Mend | None) -> bool:
        troubles, self.troubles, are_all_done = self.troubles, [], True
        for step, case, calls, incident in troubles:
            mend = shared
            if mend is None and self._is_mending:
                self.mender.note_trouble(step, self._monitor.run.history)
                mend = (
                    ALONE if is_distributed() else self.mender.carry_out(Plan.of(case), step, case.models or Models([]))
                )
            if mend and mend.done:
                self._put_back(calls)
                if case.attribute:
                    self._starts.clear()
            are_all_done &= bool(mend and mend.done)
            self.reporter.report(step, case, mend, incident)
        return are_all_done

    def _put_back(self, calls: list[Node]) -> None:
        for call in sorted(calls, key=lambda call: -call.serial):
            if call.snapshot:
                call.snapshot.restore(values_only=True)

    def _drop(self, weights: list[Tensor]) -> None:
        """Zeros, as a script that steps by hand reads them. An optimizer's step is left out altogether."""
        self.is_dropping = True
        for gradient in (weight.grad for weight in weights if weight.grad is not None):
            values_of(gradient.detach()).zero_()
        self._restore_start()

    def _restore_start(self) -> None:
        for _, snapshot in reversed(self._starts.values()):
            snapshot.restore(values_only=True)

    def before_step(self) -> None:
        if self.troubles and not is_distributed():
            self.is_dropping |= self._mend_each(None)
        if self.is_dropping:  # later micro-batches have written too
            self._restore_start()

    @torch.no_grad()
    def after_step(self) -> None:
        scalings, self._scalings = self._scalings, []
        for weight, factors in scalings:
            as_rows(weight).mul_(factors[:, None].to(weight))

    def warn(self, notice: Notice, find_models: Callable[[], Models]) -> None:
        if not self.reporter.has_open_failure:
            step, case = self._monitor.run.step, case_of_notice(notice, find_models(), self._monitor.precision)
            if self.could_mend and isinstance(notice, Growing) and notice.climb.is_attention:
                self._growing.append((step, case))
                self._is_clipping = True
            else:
                self.reporter.report(step, case)
                self.draw()

    def before_backward(self, root: Root, weights: list[Tensor]) -> None:
        """The graph is still open, so the weights behind an attention can be found."""
        factors = self._clipper.factors(is_wanted=self._is_clipping and self.could_mend)
        places = {id(weight): place for place, weight in enumerate(weights)}
        own = {places[id(weight)]: rows.tolist() for weight, rows in factors.items() if id(weight) in places}
        self._factors = _smallest([self._factors, own])
        growing, self._growing = self._growing, []
        for step, case in growing:
            is_found = bool(own) and all(
                master_of(weights[place], weights, self._trained()) is not None for place in own
            )
            if is_found:
                self.mender.note_trouble(step, self._monitor.run.history)
                self.mender.has_mended = True
            self.reporter.report(step, case, _CLIPPING if is_found else _CANNOT_CLIP)

    def _masters(self, weights: list[Tensor]) -> list[tuple[Tensor, Tensor]]:
        factors, self._factors = self._factors, {}
        masters = ((master_of(weights[place], weights, self._trained()), rows) for place, rows in factors.items())
        return [(master, torch.tensor(rows)) for master, rows in masters if master is not None]

    def curves(self) -> Curves:
        climbs = [each for each in self._monitor.growth.climbs.values() if each.is_attention]
        if unnamed := [each.place.module for each in climbs if each.place.module not in self._names]:
            models = Models(filter(None, unnamed))
            self._names |= {module: models.name_of(module) or "the top level" for module in unnamed}
        names = [self._names[each.place.module] for each in climbs]
        lines = [f"{name} ({number})" if names.count(name) > 1 else name for number, name in enumerate(names, 1)]
        scores = {
            f"largest attention logit/{line}": climb.values.points for line, climb in zip(lines, climbs, strict=True)
        }
        return {name: curve.points for name, curve in self._monitor.curves.items()} | scores

    def draw(self) -> None:
        self.reporter.draw(self.curves())

    def finish(self) -> None:
        monitor, reporter = self._monitor, self.reporter
        self._mend_each(None)
        recovered = self.mender.has_recovered(monitor.run.history) if self.mender.has_mended else None
        if not reporter.ledger.read().findings:
            if not monitor.may_sample:
                reporter.note("compiled code was left alone, so growth and accuracy were not checked. No step failed.")
            elif monitor.precision == "fp32" and monitor.dtypes and not self.options.emulate:
                reporter.note(
                    "this run was all fp32, so half precision was not checked. Without a GPU, add --emulate fp16."
                )
        reporter.finish(recovered and not reporter.has_open_failure)
        self.draw()


def _smallest(many: list[dict[int, list[float]]]) -> dict[int, list[float]]:
    found: dict[int, list[float]] = {}
    for place, rows in ((int(place), rows) for some in many for place, rows in some.items()):
        found[place] = list(map(min, rows, found.get(place, rows)))
    return found
