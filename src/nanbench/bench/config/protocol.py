"""Which protocol a run's numbers belong to."""

from collections.abc import Mapping
from typing import Any

# Raised whenever a change can alter some run's numbers.
PROTOCOL = 3
PRECISIONS = ("fp32", "bf16", "fp16")  # the columns of the three tables
BF16_TRUE = "bf16-true"  # the optimizer steps the bf16 weights themselves
EVERY_PRECISION = (*PRECISIONS, BF16_TRUE)
TF32 = "tf32"  # fp32 with a GPU's shortcut, which is only ever timed
ATTENTIONS = ("eager", "fused")  # of a published checkpoint
BASELINES = ("reported", "fixed")  # the variants that every table has
PRETRAINING = "pretraining"  # a size, and the workload that it makes

# Under autocast these use each weight once in a pass, and have no recurrent layer. A test holds them to it.
_SHARING_NO_WEIGHT = ("avec", "speech2c", "w2v2_conformer")
_TRAINED_BY_FAIRSEQ = ("mirgan", "speech2c", "w2v2_conformer")


def number_format(precision: str) -> str:
    """Returns the format in which a run of this precision computes: fp32, bf16 or fp16."""
    return "bf16" if precision == BF16_TRUE else precision


def stops_at_first_fault(precision: str, system: str | None) -> bool:
    """Without a loss scale, fairseq's trainer ends at the first gradient that is not finite. The others skip it."""
    return precision != "fp16" and system in _TRAINED_BY_FAIRSEQ


def earliest_protocol(precision: str, config: Mapping[str, Any]) -> int:
    """Returns the first protocol that gives this run today's numbers. Its key, and its records, hold from that one on.

    Protocol 2 corrected three things, all in half precision: the sums in a half model's norms and embeddings, the sum
    of a shared weight's gradients under autocast, and the dtype of recurrent layers. Protocol 3 changed only when a run
    ends, so it changed no key.
    """
    if precision == "fp32":
        return 1
    if precision == BF16_TRUE:
        return 3
    is_untouched = config.get("system") in _SHARING_NO_WEIGHT or _is_plain_espnet(config)
    if is_untouched and config.get("half") == "autocast":
        return 1
    return 2


def _is_plain_espnet(config: Mapping[str, Any]) -> bool:
    model = config.get("model", {}).get("config") if config.get("system") == "espnet" else None
    if not isinstance(model, dict) or (model.get("encoder"), model.get("decoder")) != ("conformer", "transformer"):
        return False
    is_reused = (model.get("encoder_conf") or {}).get("interctc_layer_idx")
    return model.get("frontend", "default") == "default" and not is_reused
