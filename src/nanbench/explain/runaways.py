"""A finite loss that has run away: it jumped far above its level and stayed, or fell back towards its start."""

from collections.abc import Sequence
from statistics import median
from typing import NamedTuple

_WINDOW = 5  # lines
_JUMP = 10  # times the level before
_FALLEN_BACK = 3  # times the lowest level
_LOST = 0.08  # of what the loss had gained. The noise of a fitted model is far less
_FALLS_AGAIN = 0.7  # of the level after a step up, as when a term has joined the loss


class Runaway(NamedTuple):
    """This says where the loss left its level, and what that level was."""

    start: int  # the place of its first loss
    level: float  # before it
    is_certain: bool


def runaway_in(losses: Sequence[float]) -> Runaway | None:
    """Looks only at how the losses end."""
    width = max(1, min(_WINDOW, len(losses) // 3), len(losses) // 100)
    levels = [median(losses[start : start + width]) for start in range(0, len(losses) - width + 1, max(1, width // 2))]
    if len(losses) < 3 or min(levels) <= 0:
        return None
    lowest = min(levels)
    now = median(losses[-width:])
    bound = max(_FALLEN_BACK * lowest, lowest + _LOST * (levels[0] - lowest))
    if now <= bound:
        return None
    start = len(losses) - width
    while start and median(losses[max(0, start - width) : start]) > bound:
        start -= 1
    start = next(place for place in range(max(0, start - width // 2), len(losses)) if losses[place] > bound)
    since = losses[start:]
    if len(since) >= 2 * width and now < _FALLS_AGAIN * median(since[:width]) and now < _JUMP * max(losses[:3]):
        return None
    return Runaway(start, lowest, is_certain=len(since) >= 3 and now > _JUMP * lowest and now > levels[0])
