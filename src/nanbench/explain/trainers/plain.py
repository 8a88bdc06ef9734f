"""Any line with a loss in it, and torch's own errors."""

import re
from collections.abc import Iterator

from nanbench.explain.events import NUMBER, Message, Report, Trainer, first, named

_LOSS = re.compile(rf"""([a-z]+[ _/.-])?loss(?:_step|_epoch)?["']?(?: *[=:,] *| +|\t){NUMBER}""", re.IGNORECASE)
_PLACE = re.compile(r"\b(epoch|step|iter(?:ation)?|update|batch)\W{0,4}(\d+)", re.IGNORECASE)
_HELD_OUT, _TRAINING = re.compile(r"\b(val|eval|dev|test)", re.IGNORECASE), re.compile("train", re.IGNORECASE)
_norm, _scale, _rank = (
    named("grad(?:ient)?[ _]?norm", "gnorm"),
    named("(?:loss|grad)[ _]scale"),
    first(r"(?i)\brank\W{0,2}(\d+)"),
)


def _reports(line: str) -> Iterator[Report]:
    """The first loss of each kind. The others are taken for its parts."""
    place = ", ".join(f"{word.lower()} {int(number)}" for word, number in _PLACE.findall(line)[:2]) or "a line"
    seen, start = set(), 0
    for found in _LOSS.finditer(line):
        before, start = line[start : found.start(2)], found.end()
        is_evaluation = bool(_HELD_OUT.search(before)) and not _TRAINING.search(found[1] or "")
        if is_evaluation not in seen and not (True in seen and not _TRAINING.search(before)):
            seen.add(is_evaluation)
            yield Report(place, float(found[2]), _norm(line), _scale(line), _rank(line), is_evaluation)


TRAINER = Trainer(
    "a training script",
    _reports,
    messages=[
        Message("returned nan values in its", "Anomaly detection met a NaN in the backward pass.", is_fatal=True),
        Message("is non-finite, so it cannot be clipped", "Clipping met a non-finite gradient.", is_fatal=True),
        Message("but found invalid values", "A distribution was given a NaN, or a value out of range.", is_fatal=True),
        Message("probability tensor contains either", "Sampling was given a NaN or an Inf.", is_fatal=True),
        Message("without overflow", "A constant, most often a mask's, does not fit fp16.", is_fatal=True),
        Message("Attempting to unscale FP16 gradients", "A GradScaler needs the weights in fp32.", is_fatal=True),
        Message("NaN or Inf found in input tensor", "TensorBoard was given a non-finite value to log."),
    ],
)
