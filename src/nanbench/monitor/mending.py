"""`--mend`: the plan that a case allows, the same on every rank, and the account of what was done."""

from collections import deque
from dataclasses import dataclass
from typing import Any, NamedTuple

from nanbench.detectors.history import History
from nanbench.monitor.inquiry import Case
from nanbench.monitor.launching import MOST_MENDS
from nanbench.monitor.models import Models
from nanbench.remedies.kinds import DropBias
from nanbench.remedies.remedy import Remedy

_MOST_DROPPED, _OF_THE_LAST = 10, 40  # updates


class Mend(NamedTuple):
    done: bool
    words: str


ALONE = Mend(False, "Nothing was altered: the other ranks have not failed with this one, and cannot change with it.")


@dataclass(frozen=True)
class Plan:
    """The failed update is dropped, whatever else is done."""

    remedy: Remedy | None = None
    backward_outside: bool = False

    @classmethod
    def of(cls, case: Case) -> "Plan | None":
        is_possible = case.proven or case.needs_backward_outside or case.is_of_this_batch
        return cls(case.proven, case.needs_backward_outside) if is_possible else None

    def to_dict(self) -> dict[str, Any]:
        return {"remedy": self.remedy and self.remedy.to_dict(), "backward_outside": self.backward_outside}

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "Plan":
        return cls(stored["remedy"] and Remedy.from_dict(stored["remedy"]), stored["backward_outside"])


class Mender:
    def __init__(self) -> None:
        self.backward_outside = self.has_given_up = self.has_mended = False
        self._changes, self._dropped = 0, deque[int](maxlen=_MOST_DROPPED)
        self._level_before: float | None = None
        self.first_step: int | None = None
        self._count_before = 0

    def note_trouble(self, step: int, history: History) -> None:
        if self.first_step is None:
            self.first_step, self._count_before = step, history.count
            self._level_before = history.best.loss if history.best else history.level if history.count else None

    def has_recovered(self, history: History) -> bool | None:
        """Within a quarter of what the loss had gained. With no level before the trouble, any finite one will do."""
        if self.first_step is None:
            return None
        if history.count == self._count_before or (before := self._level_before) is None:
            return history.count > self._count_before
        return history.level <= before + max((history.first_loss - before) / 4, abs(before) / 4)

    def carry_out(self, plan: Plan | None, step: int, models: Models) -> Mend:
        if plan is None:
            return Mend(
                False, "Nothing was altered: no remedy that can be applied to a live run works. The code must change."
            )
        if not (plan.remedy or plan.backward_outside):
            return self._drop(step)
        self._changes += 1
        if self._changes > MOST_MENDS:
            self.has_given_up = True
            return Mend(False, f"Nothing was altered: the watch gives up after {MOST_MENDS} changes to the model.")
        self.has_mended = True
        self.backward_outside |= plan.backward_outside
        sentences = ["backward() now runs outside autocast. To make that last, move it out."] * plan.backward_outside
        if plan.remedy is None:
            return Mend(True, sentences[0])
        plan.remedy.apply(models.whole)
        parts = models.in_own_names(plan.remedy)
        sentences.append(
            f"From now on: {'; '.join(str(part) + f' of {model}' * bool(model) for model, part in parts)}."
        )
        if not isinstance(plan.remedy, DropBias):
            sentences.append("A checkpoint, a pickle or a scripted model does not hold this change.")
        sentences.append(
            f"To make that last, add this where {' and '.join(model or 'the model' for model, _ in parts)} is built:"
        )
        return Mend(True, "\n".join([" ".join(sentences), *(part.line or "" for _, part in parts)]))

    def _drop(self, step: int) -> Mend:
        if len(self._dropped) == _MOST_DROPPED and step - self._dropped[0] < _OF_THE_LAST:
            self.has_given_up = True
            return Mend(
                False,
                f"Nothing was altered: the watch gives up after {_MOST_DROPPED} dropped updates within {_OF_THE_LAST}.",
            )
        self._dropped.append(step)
        self.has_mended = True
        return Mend(
            True,
            "Dropped this update, and put back what it had changed. To make that last, "
            "skip such a batch in the script.",
        )
