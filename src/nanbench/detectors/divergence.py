"""A loss that has blown up, fallen back or frozen.

A curriculum also makes a loss jump. So a loss that is merely worse counts only with a sign that the weights were
harmed: a gradient far beyond any before it, a higher rate, or weights that have grown.
"""

import math
from dataclasses import dataclass, replace
from itertools import pairwise
from statistics import median
from typing import Literal

from nanbench.capture import events
from nanbench.detectors.detector import Detector, Run
from nanbench.detectors.failure import Failure, FiniteFailure, number
from nanbench.detectors.history import BLOCK, Measures
from nanbench.diagnosis.diagnosed import DiagnosedFailure
from nanbench.diagnosis.triage import Triage
from nanbench.tracing.operations import Place

_BLOWN_UP, _RISES = 1e4, 3  # times the first loss, after so many rises in a row
_LOST = 0.25  # of what the loss had gained
_FAR_ABOVE = 5  # times the first loss
_LONE = 4  # times the later gradients
_BLOCKS_APART = 6
_MOST_LINES = 256
_SPIKE = 10
_HIGHER_RATE = 3
_GROWN = 1.5
_NEAR = 0.1  # of its earlier level, within which a loss has come back
Sign = Literal["blow_up", "spike", "rate", "weights", "frozen"]


@dataclass(frozen=True)
class Diverged(FiniteFailure):
    """The loss has left the level that it had reached."""

    kind = "diverged"
    stage = "optimizer"
    sign: Sign
    began: int
    first: float
    good: Measures
    now: Measures
    checkpoint: str | None

    def explanation(self) -> str:
        good = self.good
        now = self.now
        first = self.first
        course = f"The loss began at {number(first)}, was {number(good.loss)} at update {good.step}, " + (
            f"and rose to {number(now.loss)}." if self.sign == "blow_up" else f"and is {number(now.loss)} now."
        )
        if self.sign not in ("blow_up", "frozen") and now.loss > first - 0.1 * (first - good.loss):
            course += " That is back at chance, or worse."
        signs = {
            "blow_up": f"It has blown up, at a learning rate of {now.rate:g}, which is the likely cause.",
            "spike": (
                f"One gradient, with a norm of {number(now.norm)}, was far larger than any before it, "
                "and the model has not recovered."
            ),
            "rate": f"The learning rate has risen from {good.rate:.2g} to {now.rate:.2g}, which is the likely cause.",
            "weights": (
                f"The weights' norm has grown from {number(good.weights)} to {number(now.weights)}. "
                f"The learning rate of {now.rate:.2g} is the likely cause."
            ),
            "frozen": "It has frozen: every gradient is zero, as when units have died or saturated.",
        }
        return f"{course} {signs[self.sign]} The trouble began at about update {self.began}."

    def diagnose(self, triage: Triage) -> DiagnosedFailure:
        diagnosed = super().diagnose(triage)
        if triage.precision == "fp32":
            return diagnosed
        # No replay of one step can tell.
        diagnosed = replace(diagnosed, diagnosis=replace(diagnosed.diagnosis, fails_in_fp32=None))
        return diagnosed.with_sentence(
            f"Whether fp32 would diverge too is not known: {triage.precision} alone can do this."
        )

    def advice(self) -> str:
        back = (
            f"Go back to {self.checkpoint}"
            if self.checkpoint
            else f"Go back to a checkpoint from before update {self.began}"
        )
        if self.sign == "spike":
            return f"{back}. Clip the gradient norm, and look at that update's batch."
        return f"{back}. Lower the learning rate, or warm it up for longer."


class Divergence(Detector):
    """This follows the loss, and tells when it leaves its level. It also notes when the loss comes back."""

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._last_look = 0
        self._lines: set[str | None] = set()  # that the loss has been computed on
        self._joined_at = 0  # the last update at which a new one joined them

    def updated(self) -> None:
        history = self.run.history
        last = [history.recent[-back] for back in range(min(len(history.recent), _RISES + 1), 0, -1)]
        reference = max(abs(history.recent[0].loss), abs(history.first_loss) * (history.count > 8))
        is_rising = len(last) > _RISES and all(later.loss > 2 * abs(earlier.loss) for earlier, later in pairwise(last))
        if is_rising and last[-1].loss > _BLOWN_UP * reference > 0:
            good = min(history.recent, key=lambda update: update.loss)
            began = next(
                update.step for update in history.recent if update.step > good.step and update.loss > 2 * reference
            )
            self._tell("blow_up", began, good, last[-1])
        elif history.has_new_block and len(history.blocks) > 1:
            blocks = list(history.blocks)
            self._look_closer(*blocks[-2:])
            if self._has_come_back(blocks):
                history.lost_level = math.nan
                history.has_diverged = False
            if not (history.is_adversarial or history.has_diverged or {"inaccurate", "lost_update"} & self.run.told):
                self._judge(blocks)

    def accounts_for(self, failure: Failure) -> bool:
        """After the weights have run away and the loss with them, where a value overflows is chance."""
        history = self.run.history
        if history.count < _RISES or history.is_adversarial or {"inaccurate", "lost_update"} & self.run.told:
            return False
        good = history.lowest
        start = abs(history.first_loss if history.count > 8 else history.recent[0].loss)
        high = [each for each in list(history.recent)[-BLOCK:] if each.loss > _FAR_ABOVE * start > 0]
        now = history.recent[-1]
        norms = [each.weights for each in (good, *history.recent) if each.weights > 0]
        has_grown = not norms or not now.weights <= _GROWN * min(norms)
        if len(high) < 2 or not has_grown:  # one may be a hard batch
            return False
        risen = (each.step for each in history.recent if each.step > good.step and each.loss > 2 * start)
        self._tell("blow_up", next(risen, high[0].step), good, now._replace(loss=max(each.loss for each in high)))
        history.failed_at = history.failed_at or failure.step
        return True

    def hear(self, event: events.Event) -> None:
        if isinstance(event, events.Backward) and event.backward.start and len(self._lines) < _MOST_LINES:
            lines = {node.location for node in event.backward.start.nodes}
            if not lines <= self._lines:
                self._lines |= lines
                self._joined_at = self.run.step

    def _look_closer(self, before: Measures, now: Measures) -> None:
        """Other input may have met a fault of precision."""
        has_changed = now.loss > 1.5 * before.loss > 0 or now.norm == 0 < before.norm
        if has_changed and now.step > 2 * self._last_look:
            self._last_look = now.step
            self.run.ask_for_sample(shadowed=True)

    def _has_come_back(self, blocks: list[Measures]) -> bool:
        earlier = self.run.history.lost_level
        if math.isnan(earlier):
            return False
        level = median(block.loss for block in blocks[-_BLOCKS_APART:])
        return level <= earlier + _NEAR * abs(earlier)

    def _judge(self, blocks: list[Measures]) -> None:
        history = self.run.history
        last = blocks[-_BLOCKS_APART:]
        best = history.best
        first = history.first_loss
        if best is None or len(blocks) <= _BLOCKS_APART:
            return
        if all(block.norm == 0 and block.loss > first / 2 > 0 for block in last):
            began = next(block.step + BLOCK for block in [*blocks[::-1], blocks[0]] if block.norm or block is blocks[0])
            self._tell("frozen", began, best, last[-1])
        bound = best.loss + max(_LOST * (first - best.loss), best.loss / 2)
        if not (first - best.loss > abs(first) / 5 and all(block.loss > bound for block in last)):
            return
        onset = max((place for place, block in enumerate(blocks) if block.loss <= bound), default=0)
        calm = blocks[: max(1, onset)]
        around = blocks[onset : onset + 2]
        after = blocks[onset + 1]
        spike = max(around, key=lambda block: block.norm if math.isfinite(block.norm) else 0)
        good = min(blocks[: onset + 1][-32:], key=lambda block: block.loss)
        now = last[-1]
        is_gradual = after.loss - blocks[max(0, onset - 1)].loss < 0.6 * (max(block.loss for block in last) - good.loss)
        is_same_data = 0.77 < now.size / (good.size or 1) < 1.3
        has_rate_jumped = after.rate > _HIGHER_RATE * blocks[max(0, onset - 1)].rate
        # A term that joins the loss brings a new line, or a gradient that stays large.
        if abs(self._joined_at - after.step) <= 2 * BLOCK and self._joined_at > BLOCK:
            return
        is_lone = spike.norm > _LONE * median(block.norm for block in last[1:])
        if is_lone and spike.norm > _SPIKE * max(block.norm for block in calm):
            self._tell("spike", spike.step, good, now._replace(norm=spike.norm))
        elif (has_rate_jumped or is_gradual) and is_same_data and now.rate > _HIGHER_RATE * min(good.rate, best.rate):
            self._tell("rate", blocks[onset].step, good, now)
        elif is_gradual and is_same_data and now.weights > _GROWN * good.weights:
            self._tell("weights", blocks[onset].step, good, now)

    def _tell(self, sign: Sign, began: int, good: Measures, now: Measures) -> None:
        history = self.run.history
        was_told = history.has_diverged
        history.has_diverged = True
        if sign in ("blow_up", "frozen"):  # such a model can be dead at a low loss
            history.lost_level = math.nan
        else:
            history.lost_level = history.lowest.loss
        # A later save to the same file has replaced an earlier one.
        last_saved = {path: step for step, path in history.saved}
        checkpoint = max(
            (path for path in last_saved if last_saved[path] < began), key=last_saved.__getitem__, default=None
        )
        if not was_told:
            first = history.recent[0].loss if history.count <= 8 else history.first_loss
            self.run.tell(Diverged(Place(history.step_location), sign, began, first, good, now, checkpoint))
