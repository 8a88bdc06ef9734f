"""Megatron, which leaves a non-finite loss out of its line."""

import math
from collections.abc import Iterator

from nanbench.explain.events import Message, Report, Trainer, first, named

_iteration = first(r"\biteration +(\d+)/ *\d+ \|")
_evaluated = first(r"validation loss at iteration (\d+)")
_loss = named("(?:lm[ _])?loss(?: value)?")
_norm = named("grad norm")
_scale = named("loss scale")
_skipped = named("number of skipped iterations")


def _reports(line: str) -> Iterator[Report]:
    iteration = _iteration(line)
    if iteration and (skipped := _skipped(line)) is not None:
        loss = _loss(line)
        norm = _norm(line)
        if loss is None and not skipped and not math.isfinite(norm or 0):
            loss = math.nan
        yield Report(f"iteration {iteration}", loss, norm, _scale(line), has_stepped=loss is not None)
    elif (iteration := _evaluated(line)) and (loss := _loss(line)) is not None:
        yield Report(f"iteration {iteration}", loss, is_evaluation=True)


TRAINER = Trainer(
    "Megatron",
    r"number of skipped iterations",
    _reports,
    messages=[Message("found NaN in local", "Megatron's own check met a NaN, and stopped the run.", is_fatal=True)],
)
