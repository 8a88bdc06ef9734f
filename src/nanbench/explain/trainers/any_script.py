"""What any script may print: torch's own errors, and its own words for a NaN or a skipped update."""

import re

from nanbench.explain.events import Message, Skip, Trainer, named

_BAD = r"(?:nan|inf(?:inite|inity)?|non-?finite|not finite)"
_SUBJECT = r"(?:loss|grad\w*)"
_ALARM = re.compile(
    rf"\b{_SUBJECT}(?: \w+)? (?:is|are|was|became|contains?) {_BAD}\b"
    rf"|(?<![=:] )(?<![=:])\b{_BAD} (?:[a-z]+ ){{0,3}}{_SUBJECT}\b(?!( norm| scale)? *[=:]? *(?:[-\d]|nan|inf))"
    r"|gradient overflow",
    re.IGNORECASE,
)
_ENDS = re.compile(r"stop|abort|exit|terminat|^\S*(Error|Exception)\b", re.IGNORECASE)
_STOPPED = Message("the loss or a gradient is not finite", "The script said so, and stopped.", is_fatal=True)
_SKIPPED = Message("a loss or a gradient is not finite", "The script said so, and went on. A few are normal in fp16.")
_new_scale = named("scale to")


def alarm_in(line: str) -> tuple[Message, Skip | None] | None:
    if not _ALARM.search(line):
        return None
    if _ENDS.search(line):
        return (_STOPPED, None)
    return (_SKIPPED, Skip(_new_scale(line)))


TRAINER = Trainer(
    "a training script",
    "",
    lambda _: (),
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
