"""icefall, each of whose ranks writes its own lines."""

import re
from collections.abc import Iterator

from nanbench.explain.events import Message, Probe, Report, Trainer, first, named

_PLACE = re.compile(r"Epoch (\d+), (?:batch (\d+),.*?loss\[|validation\b[^:]*:)")
_loss = named("loss")
_scale = named("grad_scale")
_rank = first(r"\((\d+)/\d+\) ")
_hooked = first(r"The sum of (\S+) is not finite")


def _reports(line: str) -> Iterator[Report]:
    found = _PLACE.search(line)
    if found and (loss := _loss(line[found.end() :])) is not None:
        place = f"epoch {found[1]}"
        if found[2]:
            place += f", batch {found[2]}"
        yield Report(place, loss, None, _scale(line), _rank(line), is_evaluation=not found[2])


TRAINER = Trainer(
    "icefall",
    r"loss\[loss=",
    _reports,
    "python zipformer/train.py …",
    lambda line: Probe(module, is_forward_infinity=False) if (module := _hooked(line)) else None,
    [
        Message("Grad scale is small", "The loss scale has sunk far below what a healthy run needs."),
        Message("grad_scale is too small", "Every update overflowed until icefall gave up.", is_fatal=True),
        Message("The sum of", "With --inf-check, a hook met a non-finite value."),
    ],
)
