"""DeepSpeed, whose lines stand among those of the trainer that uses it."""

import re

from nanbench.explain.events import Message, Skip, Trainer, first, named

_attempted = named("Attempted loss scale")
_reduced = named("reducing to")
_rank = first(r"Rank (\d+) Skipping")
_SKIPPED = re.compile(r"Skipping step\.")


def _warnings(line: str) -> Skip | None:
    if not _SKIPPED.search(line):
        return None
    attempted = _attempted(line)
    reduced = _reduced(line)
    return Skip(reduced, _rank(line), is_at_floor=reduced is not None and reduced == attempted and reduced <= 1)


TRAINER = Trainer(
    "DeepSpeed",
    r"\[deepspeed\]|Attempted loss scale",
    lambda _: (),
    "deepspeed train.py …",
    _warnings,
    [
        Message("Skipping step.", "DeepSpeed skipped an update whose gradients overflowed. A few are normal."),
        Message("loss scale already at minimum", "Updates overflow even at the lowest loss scale.", is_fatal=True),
    ],
)
