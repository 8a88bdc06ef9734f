"""Which settings make no difference in a precision. Cells that differ only in those are one computation."""

from typing import Any

from nanbench.bench.config.protocol import BF16_TRUE
from nanbench.bench.config.schema import Config
from nanbench.bench.config.systems import BUILT_IN


def effective(config: Config, precision: str) -> dict[str, Any]:
    """Returns the settings that decide a run's numbers."""
    values = config.model_dump(mode="json")
    if precision == BF16_TRUE:
        del values["half"]
        return values
    values.pop("rounding", None)
    if precision == "fp32" or config.half == "autocast":
        values.pop("fp32_batch_norm", None)
    if precision == "fp32":
        del values["half"]
        if config.system in BUILT_IN:
            values["model"].pop("fp32_branches", None)
            attention = values["model"].get("attention")
            if isinstance(attention, dict):
                del attention["fp32_from"]
                attention["mask"] = attention["mask"].removesuffix("_in_place")
    return values
