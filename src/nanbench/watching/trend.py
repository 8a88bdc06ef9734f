"""Early warning: whether a module's headroom is about to run out."""

from collections import deque
from statistics import linear_regression

from nanbench.diagnosis.findings import operation_words
from nanbench.diagnosis.headroom import SAFE_BITS
from nanbench.diagnosis.ranges import ModuleRange

_SAMPLES_FITTED, _FEWEST_SAMPLES, _SAMPLES_AHEAD = 5, 3, 10
# Every model's values grow fast at first, while they are still far from the limit.
_NEAR_BITS = 7


class Trend:
    def __init__(self) -> None:
        self._recent: deque[tuple[int, dict[str, ModuleRange]]] = deque(maxlen=_SAMPLES_FITTED)
        self._warned: set[str] = set()

    def warning(self, update: int, ranges: dict[str, ModuleRange]) -> str | None:
        """About the tightest module at risk, once for each."""
        self._recent.append((update, ranges))
        forecasts = {name: text for name in ranges if (text := self._forecast(name))}
        new = [name for name in forecasts if name not in self._warned]
        self._warned.update(new)
        if not new:
            return None
        name, module = new[0], ranges[new[0]]
        others = f" So may {len(new) - 1} other module(s)." if len(new) > 1 else ""
        room = f"{module.bits:.1f} bits of headroom in {operation_words(module.op)}"
        return f"{name or 'The top level'} has {room}, and {forecasts[name]}.{others}"

    def _forecast(self, name: str) -> str | None:
        updates, bits = zip(
            *((update, ranges[name].bits) for update, ranges in self._recent if name in ranges), strict=True
        )
        if bits[-1] < SAFE_BITS:
            return "may overflow on any batch"
        if bits[-1] > _NEAR_BITS or len(bits) < _FEWEST_SAMPLES or not bits[-3] > bits[-2] > bits[-1]:
            return None
        falls = -linear_regression(updates, bits).slope
        if bits[-1] > falls * _SAMPLES_AHEAD * (updates[-1] - updates[-2]):
            return None
        return f"at this rate will overflow near update {updates[-1] + bits[-1] / falls:.0f}"
