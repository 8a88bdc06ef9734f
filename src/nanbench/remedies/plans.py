"""What --mend is to do about a failure, the same on every rank, and how often it may."""

from collections import deque
from dataclasses import dataclass
from typing import Any

from nanbench.remedies.remedy import Remedy

MOST_MENDS = 10
_MOST_DROPPED = 10
_OF_THE_LAST = 40  # updates


@dataclass(frozen=True)
class Plan:
    """The failed update is dropped, whatever else is done."""

    remedy: Remedy | None = None  # shown to work as it would be applied
    backward_outside: bool = False  # of autocast

    def to_dict(self) -> dict[str, Any]:
        return {"remedy": self.remedy and self.remedy.to_dict(), "backward_outside": self.backward_outside}

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "Plan":
        return cls(stored["remedy"] and Remedy.from_dict(stored["remedy"]), stored["backward_outside"])


class Budget:
    """A run that needs mending all the time is not being saved."""

    def __init__(self) -> None:
        self.is_spent = False
        self._changes = 0
        self._dropped: deque[int] = deque(maxlen=_MOST_DROPPED)

    def refusal(self, plan: Plan, step: int) -> str | None:
        """Counts the plan, and says why it is one too many, if it is."""
        if plan != Plan():
            self._changes += 1
            self.is_spent = self._changes > MOST_MENDS
            limit = f"{MOST_MENDS} changes to the model"
        else:
            self.is_spent = len(self._dropped) == _MOST_DROPPED and step - self._dropped[0] < _OF_THE_LAST
            self._dropped.append(step)
            limit = f"{_MOST_DROPPED} dropped updates within {_OF_THE_LAST}"
        if not self.is_spent:
            return None
        return f"the watch gives up after {limit}"
