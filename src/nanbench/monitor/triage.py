"""Replaying what has failed, to find which call is at fault. This is the only part that runs the user's code again."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

from torch import Tensor, nn

from nanbench.detectors.detector import Clipping, Notice, Run
from nanbench.detectors.inaccuracy import Inaccuracy
from nanbench.diagnosis.exceptions import symptom_of
from nanbench.diagnosis.progress import showing_progress
from nanbench.diagnosis.reruns import Rerun, Trial
from nanbench.diagnosis.state import is_finite
from nanbench.diagnosis.underflow import underflow
from nanbench.findings.diagnosis import Diagnosis, not_repeated, not_run
from nanbench.findings.finding import Stage
from nanbench.monitor import inquiry
from nanbench.monitor.inquiry import Case
from nanbench.monitor.models import Models
from nanbench.monitor.notices import case_of_notice
from nanbench.monitor.observer import Observer
from nanbench.monitor.replaying import Replay
from nanbench.monitor.roots import Root
from nanbench.monitor.tape import Node, Tape
from nanbench.precision.collectives import is_distributed
from nanbench.precision.scaling import SUNK_SCALE

_STAGES: dict[str, Stage] = {"gradients": "backward", "buffers": "state"}


class _Search(NamedTuple):
    trial: Trial
    precision: str
    case: Case | None = None


class Triage:
    def __init__(self, tape: Tape, trained: Callable[[], list[Tensor]], leaves: Callable[[], list[Tensor]]) -> None:
        self._tape, self._trained, self._leaves = tape, trained, leaves
        self.is_replaying = self.is_for_mending = False
        self.step, self.precision = 1, "fp32"  # the run's, for a step that cannot be run again
        self.whole_weights: dict[int, Tensor] = {}  # of a sharded model, for the replay in hand
        self.earlier_calls: dict[nn.Module, Node] = {}  # of each module, in the update before

    def models(self, nodes: Sequence[Node]) -> Models:
        weights = [source for node in nodes for source in node.sources if isinstance(source, nn.Parameter)]
        modules = [module for node in nodes for module in node.modules]
        # A criterion may reach its model by no argument.
        has_weights = any(next(module.parameters(), None) is not None for module in modules)
        return Models(modules, weights if has_weights else [*weights, *self._leaves()])

    def of_call(self, node: Node, place: int | None, spoilt: str) -> Case:
        replay = Replay(node, place, self.models(node.ancestry()))
        return self._concluded(replay, self._search(replay, 1), spoilt)

    def of_exception(self, node: Node, place: int | None, error: str, root: Root | None = None) -> Case | None:
        """One that does not come again from a non-finite value, or from rounding, is none of ours."""
        replay = Replay(node, place, self.models(node.ancestry()), root and root.regions)
        found = self._search(replay, 1)
        if found.case or found.precision == "fp32":
            return found.case
        notices: list[Notice] = []
        with self._opened(replay, 1) as rerun:
            rerun = replace(rerun, symptom=symptom_of(error))
            observer = Observer([Inaccuracy(Run(notices.append, is_shadowed=True))], shadowed=True)
            if rerun.trial().failed and rerun.in_fp32.trial().passed:
                replace(rerun, loss_fn=observer.observing()(rerun.loss_fn)).trial()
        case = case_of_notice(notices[0], replay.models, found.precision) if notices else None
        explanation = case and f"{case.diagnosis.explanation} That raises {error}"
        return case and replace(case, diagnosis=replace(case.diagnosis, explanation=explanation or ""))

    def of_pass(self, root: Root, spoilt: str) -> Case:
        replay = self._replay(root)
        is_scaled = root.scale is not None
        return self._concluded(replay, self._search(replay, min(_scale(root), SUNK_SCALE) if is_scaled else 1), spoilt)

    def of_doubtful_skip(self, root: Root) -> Case | None:
        """It is a fault only if a low scale fails too. None for a normal skip."""
        replay = self._replay(root)
        found = self._search(replay, min(_scale(root), SUNK_SCALE))
        if found.trial.passed and _scale(root) > SUNK_SCALE:
            return None
        return self._concluded(replay, found, "gradients")

    def of_unskipped(self, root: Root, bad: list[Tensor], clipping: Clipping | None) -> Case:
        """The scale's overflow is no fault. Stepping on it is."""
        if case := self.of_doubtful_skip(root):
            return case
        case = self._concluded(replay := self._replay(root), self._search(replay, _scale(root)), "gradients")
        case, diagnosis = replace(case, proven=None), case.diagnosis
        if clipping and float(clipping.norm) == math.inf and not any(gradient.isinf().any() for gradient in bad):
            why = (
                "A gradient overflowed under the loss scale, as is usual. Their norm is then inf, "
                "and clipping multiplies "
                "by max_norm / inf = 0. That turns each Inf into NaN, which a test for Inf misses, "
                "and the optimizer steps."
            )
            advice = "Skip the update whenever the norm that clipping returns is not finite."
            diagnosis = replace(diagnosis, phase="clip", op="clip_grad_norm_", module=None, location=clipping.location)
            return replace(case, stage="clip", diagnosis=replace(diagnosis, explanation=why, advice=advice))
        why = f"{diagnosis.explanation} But here nothing skips it, and the optimizer steps."
        advice = "Skip the update if a gradient is not finite, as a GradScaler does."
        return replace(case, diagnosis=replace(diagnosis, explanation=why, advice=advice))

    def of_underflow(self, root: Root) -> Case | None:
        with self._opened(replay := self._replay(root), _scale(root)) as rerun:
            found = rerun.trial().passed and rerun.in_fp32.trial().passed and underflow(rerun)
        return Case("stall", found, replay.models, "lost_update") if found else None

    def too_late(self, root: Root, spoilt: str) -> Case:
        why = (
            "the optimizer had stepped before its numbers came from the device. Use --stop or --mend, "
            "which wait for them"
        )
        return self._concluded(self._replay(root), _Search(Trial("could_not_run", why), self.precision), spoilt)

    def _replay(self, root: Root) -> Replay:
        return Replay(*root.output, self.models(root.nodes), root.regions)

    @contextmanager
    def _opened(self, replay: Replay, scale: float) -> Iterator[Rerun]:
        self.is_replaying = True
        try:
            with showing_progress(f"replaying step {self.step}"), replay.opened(scale, self.whole_weights) as rerun:
                yield rerun
        finally:
            self.is_replaying = False

    def _search(self, replay: Replay, scale: float, attributes: tuple[str, ...] = ()) -> _Search:
        precision = self.precision
        try:
            with self._opened(replay, scale) as rerun:
                rerun, precision = replace(rerun, attributes=attributes), rerun.precision
                if not (ending := rerun.run(traced=True)).spoilt:
                    return _Search(Trial("passed"), precision)
                trained = set(map(id, self._trained()))
                # A change to a weight would be overwritten by its master copy.
                is_own = not self.whole_weights and any(id(each) in trained for each in self._leaves())
                options = {"mend": self.is_for_mending, "may_change_weights": is_own}
                case = inquiry.case_of(replay, rerun, ending, self._tape.provenance, **options)
        except Exception as error:
            return _Search(Trial.stopped_by(error), precision if precision != "fp32" else self.precision)
        return _Search(
            Trial("failed"), precision, self._of_attribute(case) if case.attribute and not attributes else case
        )

    def _of_attribute(self, case: Case) -> Case:
        """The call that wrote it, if that was in the update before."""
        assert case.models and case.attribute
        owner, _, name = case.attribute.rpartition(".")
        module = case.models.whole.get_submodule(owner)
        for node in self.earlier_calls.values():
            before = node.snapshot.held(module, name) if node.snapshot else None
            was_finite = before is not None and is_finite(before)
            if was_finite and (earlier := self._search(Replay(node, None, case.models), 1, (case.attribute,)).case):
                why = f"The update before wrote it into {case.models.split(case.attribute)[1]}."
                explanation = f"{why} {earlier.diagnosis.explanation}"
                diagnosis = replace(earlier.diagnosis, explanation=explanation, samples=[], cures=[], remedies=[])
                return replace(case, diagnosis=diagnosis, follows=False, proven=None, is_of_this_batch=True)
        return case

    def _concluded(self, replay: Replay, found: _Search, spoilt: str) -> Case:
        if found.case:
            return found.case
        if found.trial.obstacle:
            diagnosis: Diagnosis = not_run(found.precision, spoilt, found.trial.obstacle)
        else:
            reasons = {
                "It may have come from another rank, whose gradients this one shares.": spoilt == "gradients"
                and is_distributed(),
                (
                    "A part of it ran where the watch cannot follow, as in TorchScript, an extension or another thread."
                ): any(constant.untraced for constant in replay.constants.values()),
            }
            diagnosis = not_repeated(found.precision, spoilt, [reason for reason, fits in reasons.items() if fits])
        stage = "evaluation" if replay.is_evaluation else _STAGES.get(spoilt, "forward")
        return Case(stage, replace(diagnosis, location=replay.node.location), replay.models, is_of_this_batch=True)


def _scale(root: Root) -> float:
    return 1.0 if root.scale is None else max(float(root.scale), 1e-30)
