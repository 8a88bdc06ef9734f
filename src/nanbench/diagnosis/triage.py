"""Replaying a part of a watched run, to find which call is at fault."""

from collections.abc import Container, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from torch import Tensor, nn

from nanbench.capture.backward import BackwardPass, BackwardStart
from nanbench.capture.provenance import Provenance
from nanbench.capture.tape import Node, Output
from nanbench.diagnosis.advice import for_this_run
from nanbench.diagnosis.diagnosed import DiagnosedFailure
from nanbench.diagnosis.inquiry import incident_of, inquire
from nanbench.diagnosis.line_edits import lines_in_fp32
from nanbench.diagnosis.progress import showing_progress
from nanbench.diagnosis.replaying import Replay
from nanbench.diagnosis.reruns import Ending, Rerun, Trial
from nanbench.diagnosis.underflow import underflow
from nanbench.findings.diagnosis import not_repeated, not_run
from nanbench.findings.finding import Stage, cause_of
from nanbench.precision.scaling import SUNK_SCALE
from nanbench.remedies.plans import Plan
from nanbench.torch_compat.collectives import is_distributed
from nanbench.tracing.exceptions import symptom_of
from nanbench.tracing.models import Models
from nanbench.tracing.state import is_finite

_STAGES: dict[str, Stage] = {"gradients": "backward", "buffers": "state", "stall": "stall"}
_FROM_A_RANK = "It may have come from another rank, whose gradients this one shares."
_UNTRACED = "A part of it ran where the watch cannot follow, as in TorchScript, an extension or another thread."


class Search(NamedTuple):
    """This is how a replay ended, and what it found."""

    trial: Trial
    precision: str
    found: DiagnosedFailure | None = None


@dataclass(frozen=True)
class Triage:
    """This is what a failure's diagnosis may know of the run."""

    provenance: Provenance = field(default_factory=Provenance)
    step: int = 1
    precision: str = "fp32"  # the run's, for a step that cannot be run again
    weights: Sequence[Tensor] = ()  # those that a backward pass has reached
    recent_calls: Sequence[Node] = ()  # of each model, in this update and the one before
    last_pass: BackwardPass | None = None  # whose weights have not been stepped yet
    has_scaler: bool = False
    is_for_mending: bool = False
    tries_edits: bool = True
    may_change_weights: bool = False  # a master copy would overwrite the change
    known_origins: Container[object] = ()  # a failure that is traced to one of these needs no experiments
    whole_weights: Mapping[int, Tensor] = field(default_factory=dict)  # of a sharded model
    model: nn.Module | None = None  # if the user has named it. Then each failure has an incident

    def models(self, nodes: Sequence[Node]) -> Models:
        if self.model is not None:
            return Models([self.model], among=[self.model])
        weights = [weight for node in nodes for weight in node.weights]
        modules = [module for node in nodes for module in node.modules]
        # A criterion may reach its model by no argument.
        has_weights = any(next(module.parameters(), None) is not None for module in modules)
        return Models(modules, weights if has_weights else [*weights, *self.weights])

    def replay_of(self, node: Node, place: int | None, backward: BackwardStart | None = None) -> Replay:
        return Replay(node, place, self.models(node.ancestry()), backward and backward.autocast)

    def replay_of_pass(self, backward: BackwardPass) -> Replay:
        assert backward.start
        return self.replay_of(*backward.start.output, backward.start)

    def of_output(self, output: Output, spoilt: str) -> DiagnosedFailure:
        replay = self.replay_of(*output)
        return self._concluded(replay, self.search(replay, 1), spoilt)

    def of_pass(self, backward: BackwardPass, spoilt: str) -> DiagnosedFailure:
        replay = self.replay_of_pass(backward)
        return self._concluded(replay, self._search_without_overflow(replay, backward), spoilt, _scale(backward))

    def of_doubtful_skip(self, backward: BackwardPass) -> DiagnosedFailure | None:
        """It is a fault only if a low scale fails too. A normal skip gives None."""
        replay = self.replay_of_pass(backward)
        search = self._search_without_overflow(replay, backward)
        if search.trial.passed and _scale(backward) > SUNK_SCALE:
            return None
        return self._concluded(replay, search, "gradients", _scale(backward))

    def of_overflow(self, backward: BackwardPass) -> DiagnosedFailure:
        """Diagnoses the pass at its own loss scale."""
        replay = self.replay_of_pass(backward)
        search = replace(self, has_scaler=True, tries_edits=False).search(replay, _scale(backward))
        return self._concluded(replay, search, "gradients", _scale(backward))

    def of_underflow(self, backward: BackwardPass) -> DiagnosedFailure | None:
        replay = self.replay_of_pass(backward)
        try:
            with self.opened(replay, _scale(backward)) as rerun:
                diagnosis = rerun.trial().passed and rerun.in_fp32.trial().passed and underflow(rerun)
        except Exception:  # it cannot be run again, and zeros alone prove nothing
            return None
        if not diagnosis:
            return None
        diagnosis = for_this_run(diagnosis, has_scaler=self.has_scaler)
        return self._with_incident(
            DiagnosedFailure("stall", diagnosis, replay.models, "lost_update", follows=True), replay, rerun.loss_scale
        )

    @contextmanager
    def opened(self, replay: Replay, scale: float) -> Iterator[Rerun]:
        with showing_progress(f"replaying step {self.step}"), replay.opened(scale, self.whole_weights) as rerun:
            yield rerun

    def _search_without_overflow(self, replay: Replay, backward: BackwardPass) -> Search:
        if backward.scale is None:
            return self.search(replay, 1)
        factor = _scale(backward) if backward.is_scale_a_guess else None
        return self.search(replay, min(_scale(backward), SUNK_SCALE), factor=factor)

    def search(
        self, replay: Replay, scale: float, *, factor: float | None = None, attributes: tuple[str, ...] = ()
    ) -> Search:
        """A `factor` is part of the script's loss. So the numbers are shown with it, if it fails in the same place."""
        precision = self.precision
        try:
            with self.opened(replay, scale) as rerun:
                rerun = replace(rerun, attributes=attributes)
                precision = rerun.precision
                ending = rerun.run(traced=True)
                if not ending.spoilt:
                    return Search(Trial("passed"), precision)
                if factor and _origin(own := replace(rerun, loss_scale=factor).run(traced=True)) == _origin(ending):
                    ending = own
                found = self._inquire(replay, rerun, ending)
        except Exception as error:
            return Search(Trial.stopped_by(error), precision if precision != "fp32" else self.precision)
        if found.attribute and not attributes:
            found = self._of_attribute(found)
        return Search(Trial("failed"), precision, found)

    def _inquire(self, replay: Replay, rerun: Rerun, ending: Ending) -> DiagnosedFailure:
        origin = _origin(ending)
        if origin in self.known_origins:
            return DiagnosedFailure("forward", not_repeated(rerun.precision, "loss"), origin=origin, is_repeat=True)
        may_change_weights = self.may_change_weights and not self.whole_weights
        found = inquire(
            replay, rerun, ending, self.provenance, mend=self.is_for_mending, may_change_weights=may_change_weights
        )
        if self.tries_edits and found.diagnosis.fails_in_fp32 is False:
            unscaled = replace(
                rerun, loss_scale=min(rerun.loss_scale, 1), symptom=symptom_of(ending.error) if ending.error else None
            )
            found = found.with_edit(lines_in_fp32(replay, unscaled, found.diagnosis.location))
        return replace(found, origin=origin, diagnosis=for_this_run(found.diagnosis, has_scaler=self.has_scaler))

    def _of_attribute(self, found: DiagnosedFailure) -> DiagnosedFailure:
        """Looks for the call that wrote it, in the update before."""
        assert found.models and found.attribute
        owner, _, name = found.attribute.rpartition(".")
        module = found.models.whole.get_submodule(owner)
        for node in self.recent_calls:
            before = node.snapshot.held(module, name) if node.snapshot else None
            if before is None or not is_finite(before):
                continue
            earlier = self.search(Replay(node, None, found.models), 1, attributes=(found.attribute,)).found
            if earlier:
                why = f"The update before wrote it into {found.models.split(found.attribute)[1]}."
                explanation = f"{why} {earlier.diagnosis.explanation}"
                diagnosis = replace(earlier.diagnosis, explanation=explanation, samples=[], cures=[], remedies=[])
                return replace(found, diagnosis=diagnosis, follows=False, plan=Plan())
        return found

    def _concluded(self, replay: Replay, search: Search, spoilt: str, scale: float = 1) -> DiagnosedFailure:
        if search.found:
            return search.found
        if search.trial.obstacle:
            diagnosis = not_run(search.precision, spoilt, search.trial.obstacle)
        else:
            reasons = {
                _FROM_A_RANK: spoilt == "gradients" and is_distributed(),
                _UNTRACED: any(constant.untraced for constant in replay.constants.values()),
            }
            diagnosis = not_repeated(search.precision, spoilt, [reason for reason, fits in reasons.items() if fits])
        stage = "evaluation" if replay.is_evaluation else _STAGES.get(spoilt, "forward")
        found = DiagnosedFailure(stage, replace(diagnosis, location=replay.node.location), replay.models, plan=Plan())
        return self._with_incident(found, replay, scale)

    def _with_incident(self, found: DiagnosedFailure, replay: Replay, scale: float) -> DiagnosedFailure:
        if self.model is None:
            return found
        with replay.rewound():
            return replace(found, incident=incident_of(replay, self.model, found.diagnosis.precision, scale))


def _origin(ending: Ending) -> object:
    origin = ending.origin
    return origin and (origin.given, cause_of(origin.site.location, origin.site.op, origin.site.module))


def _scale(backward: BackwardPass) -> float:
    if backward.scale is None:
        return 1.0
    return max(float(backward.scale), 1e-30)
