"""How near a run's largest values came to what fp16 can hold."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from nanbench.bench.records import Record

FP16_LIMIT = 65504
_FP16_SATURATION = math.log(2**12)  # the logit above which a sigmoid rounds to 1


def bits_left(peak: float, limit: float = FP16_LIMIT) -> float:
    return math.log2(limit / peak)


class Margin(NamedTuple):
    """This says how near one measured value came to its limit."""

    bits: float  # doublings left
    name: str
    peak: float
    limit: float

    def __str__(self) -> str:
        peak, limit = (f"{value:,.0f}" if value >= 100 else f"{value:.3g}" for value in (self.peak, self.limit))
        return f"{self.name.replace('_', ' ')} {peak} of {limit} ({self.bits:.1f} bits)"


def limit_of(name: str) -> float | None:
    if name == "discriminator_logit":
        return _FP16_SATURATION
    if not name.endswith(("score", "activation")):
        return None
    return FP16_LIMIT


def _tightest(peaks: Mapping[str, float | None], freed: set[str]) -> Margin | None:
    margins = []
    for name, peak in peaks.items():
        limit = limit_of(name)
        if peak and limit and name not in freed:
            margins.append(Margin(bits_left(peak, limit), name, peak, limit))
    return min(margins, default=None)


def _held_in_fp32(run: Record) -> set[str]:
    """Returns the gauges that this run's settings have freed of fp16's limit."""
    model = run.config.get("model", {})
    groups = {name: value for name, value in model.items() if isinstance(value, dict)}
    attention = groups.get("attention", {})
    adversary = groups.get("adversary", {})
    freed = {
        "attention_score": attention.get("fp32_from") == "products",
        "discriminator_logit": adversary.get("loss_from") == "logits",
        "activation": model.get("fp32_branches"),
        "geglu_activation": model.get("fp32_branches"),
    }
    return {name for name, is_freed in freed.items() if is_freed}


def tightest(run: Record) -> Margin | None:
    return _tightest(run.peaks, _held_in_fp32(run))
