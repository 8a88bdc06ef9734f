"""Numbering the updates of a model that may have several optimizers."""

from typing import Any
from weakref import WeakKeyDictionary

_IDLE = 64  # ends of an update, after which an optimizer that took none of them no longer counts


class Steps:
    """Each optimizer has its own count, with its skipped steps. The update's number is that of the slowest."""

    def __init__(self) -> None:
        self._counts: WeakKeyDictionary[Any, int] = WeakKeyDictionary()
        self._last_seen: WeakKeyDictionary[Any, int] = WeakKeyDictionary()
        self._with_own_loss: WeakKeyDictionary[Any, None] = WeakKeyDictionary()
        self._ends = 0

    @property
    def optimizers(self) -> list[Any]:
        return list(self._counts)

    def __contains__(self, optimizer: Any) -> bool:
        return optimizer in self._counts

    @property
    def are_adversarial(self) -> bool:
        return len(self._with_own_loss) > 1

    def is_first_loss(self, optimizer: Any) -> bool:
        return optimizer is next(iter(self._with_own_loss), optimizer)

    def begin(self, optimizer: Any, step: int, *, has_own_loss: bool) -> int:
        """Gives the number of the step that it is about to take. One that joins comes after another's step."""
        if optimizer not in self._counts or self._is_idle(optimizer):
            follows_another = any(self._last_seen[each] >= self._ends - 1 for each in self._counts)
            self._counts[optimizer] = max(0, step - 1 - follows_another)
        self._last_seen[optimizer] = self._ends
        if has_own_loss:
            self._with_own_loss[optimizer] = None
        return self._counts[optimizer] + 1

    def end(self, optimizer: Any | None, step: int) -> int:
        """Gives the number of the next update."""
        self._ends += 1
        active = [each for each in self._counts if each is optimizer or not self._is_idle(each)]
        if not active:
            return step + 1
        counted = optimizer if optimizer in active else active[0]
        self._counts[counted] += 1
        self._last_seen[counted] = self._ends
        return min(self._counts[each] for each in active) + 1

    def _is_idle(self, optimizer: Any) -> bool:
        return self._ends - self._last_seen[optimizer] > _IDLE
