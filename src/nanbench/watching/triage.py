"""Deciding, by replaying an update, whether what the watch saw is a fault, and of which call."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

from torch import Tensor, nn

from nanbench.diagnosis.findings import Diagnosis
from nanbench.diagnosis.reruns import Rerun
from nanbench.diagnosis.state import is_finite
from nanbench.diagnosis.underflow import underflow
from nanbench.precision.scaling import SUNK_SCALE
from nanbench.precision.wrappers import is_distributed
from nanbench.watching import inquiry
from nanbench.watching.findings import cause_of
from nanbench.watching.inquiry import Case
from nanbench.watching.replaying import Replay, models_of
from nanbench.watching.reporting import Reporter
from nanbench.watching.tape import Node, Output, Tape

Scaled = list[tuple[Replay, float]]


class Root(NamedTuple):
    """Where a backward pass began."""

    output: Output
    loss: Tensor  # unscaled
    scale: Tensor | float | None


class Clip(NamedTuple):
    norm: Tensor
    location: str | None


class _Search(NamedTuple):
    repeated: bool
    precision: str
    case: Case | None = None  # None too for a cause that is known


class Triage:
    def __init__(self, tape: Tape, reporter: Reporter, trained: Callable[[], list[Tensor]]) -> None:
        self._tape, self._reporter, self._trained = tape, reporter, trained
        self.replaying = False

    def model(self, nodes: list[Node]) -> nn.Module:
        """All the models of the run, so that a module has one name in every finding."""
        nodes = [*(ancestor for node in nodes for ancestor in node.ancestry()), *self._tape.module_calls()]
        weights = [*(source for node in nodes for source in node.sources), *self._trained()]
        modules = [node.callee for node in nodes if isinstance(node.callee, nn.Module)]
        return models_of(modules, [weight for weight in weights if isinstance(weight, nn.Parameter)])

    def of_calls(self, calls: list[tuple[Node, int | None]], spoilt: str, *, backward: bool = False) -> Case | None:
        """An exception that does not come again from a non-finite value is none of ours."""
        model = self.model([node for node, _ in calls])
        replays = [Replay(node, place, model, backward=backward) for node, place in calls]
        found = self._search([(replay, 1.0) for replay in replays])
        if found.repeated or spoilt == "exception":
            return found.case
        return inquiry.case_without_repeat(replays, found.precision, spoilt, [])

    def of_update(self, roots: list[Root], bad: list[Tensor], clip: Clip | None, *, stepping: bool) -> Case | None:
        """A loss or a gradient is not finite. Under a loss scale, that is a fault only if a low one fails too."""
        replays, is_scaled = self._replays(roots), any(root.scale is not None for root in roots)
        losses_hold = all(is_finite(root.loss) for root in roots)
        low = [(replay, min(scale, SUNK_SCALE) if is_scaled else scale) for replay, scale in replays]
        if not (is_scaled and losses_hold and all(self._holds(*pair) is not False for pair in low)):
            found = self._search(low)
        elif stepping:
            found = self._search(replays)
            found = found._replace(case=found.case and _as_unskipped(found.case, bad, clip))
        elif any(scale <= SUNK_SCALE for _, scale in replays):  # however it came about, the scale has sunk
            found = self._search(replays)
        else:
            return None
        if found.repeated:
            return found.case
        return self._without_repeat([replay for replay, _ in replays], found.precision, bad, losses_hold)

    def of_underflow(self, roots: list[Root]) -> Case | None:
        for replay, scale in self._replays(roots[-1:]):
            with self._opened(replay, scale) as rerun:
                if (
                    rerun.precision == "fp16"
                    and rerun.holds()
                    and rerun.in_fp32.holds()
                    and (found := underflow(rerun))
                ):
                    return Case("stall", found, replay)
        return None

    def _replays(self, roots: list[Root]) -> Scaled:
        """One for each micro-batch. Those whose loss is not finite come first."""
        model = self.model([root.output.node for root in roots])
        return [
            (Replay(*root.output, model, backward=True), 1.0 if root.scale is None else float(root.scale))
            for root in sorted(roots, key=lambda root: is_finite(root.loss))
        ]

    @contextmanager
    def _opened(self, replay: Replay, scale: float) -> Iterator[Rerun]:
        self.replaying = True
        try:
            with replay.opened(scale) as rerun:
                yield rerun
        finally:
            self.replaying = False

    def _holds(self, replay: Replay, scale: float) -> bool | None:
        with self._opened(replay, scale) as rerun:
            return rerun.holds()

    def _search(self, replays: Scaled) -> _Search:
        """For the first that fails again."""
        precision, mend = "fp32", self._reporter.is_mending
        for replay, scale in replays:
            with self._opened(replay, scale) as rerun:
                precision = rerun.precision
                if (len(replays) > 1 and rerun.holds()) or not (ending := inquiry.traced(rerun)):
                    continue
                site = ending.origin.site if ending.origin else None
                if site and cause_of(site.location, site.op, site.module) in self._reporter.causes and not mend:
                    return _Search(True, precision)
                return _Search(
                    True, precision, inquiry.case_of(replay, rerun, ending, self._tape.provenance, mend=mend)
                )
        return _Search(False, precision)

    def _without_repeat(self, replays: list[Replay], precision: str, bad: list[Tensor], losses_hold: bool) -> Case:
        birth = next(filter(None, map(self._tape.provenance.birth, bad)), None)
        if birth and replays and losses_hold and not is_distributed():
            why = "The backward pass gives finite gradients, but by the step they are not."
            return Case("clip", inquiry.with_birth(Diagnosis(False, precision, why, "clip", spoilt="gradients"), birth))
        reasons = {
            "Its loss was made where the watch cannot follow.": not replays,
            "It may have come from another rank, whose gradients this one shares.": losses_hold and is_distributed(),
            f"Each of its {len(replays)} micro-batches holds alone, but their sum may not.": losses_hold
            and len(replays) > 1,
        }
        fitting = [reason for reason, fits in reasons.items() if fits]
        return inquiry.case_without_repeat(replays, precision, "gradients" if losses_hold else "loss", fitting)


def _as_unskipped(case: Case, bad: list[Tensor], clip: Clip | None) -> Case:
    """The scale's overflow is no fault. Stepping on it is."""
    diagnosis = case.diagnosis
    if clip and float(clip.norm) == math.inf and not any(gradient.isinf().any() for gradient in bad):
        why = (
            "A gradient overflowed under the loss scale, as is usual. Their norm is then inf, and clipping multiplies "
            "by max_norm / inf = 0. That turns each Inf into NaN, which a test for Inf misses, and the optimizer steps."
        )
        advice = "Skip the update whenever the norm that clipping returns is not finite."
        diagnosis = replace(diagnosis, phase="clip", op="clip_grad_norm_", module=None, location=clip.location)
        return replace(case, stage="clip", diagnosis=replace(diagnosis, explanation=why, advice=advice), proven=None)
    why = f"{diagnosis.explanation} But here nothing skips it, and the optimizer steps."
    advice = "Skip the update if a gradient is not finite, as a GradScaler does."
    return replace(case, diagnosis=replace(diagnosis, explanation=why, advice=advice), proven=None)
