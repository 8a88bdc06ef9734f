"""SpeechBrain: its train_log.txt, and its progress bar, whose mean leaves non-finite losses out."""

import re
from collections.abc import Iterator

from nanbench.explain.events import Message, Report, Skip, Trainer, named

_EPOCH = re.compile(r"epoch: (\d+).*? - train loss:", re.IGNORECASE)
_BAR = re.compile(r"^\s*\d+%\|.*?(\d+)/\d+ \[.*train_loss=")
_loss = named("train[ _]loss")
_held_out = named("valid loss")
_IGNORED = "Patience not yet exhausted"
_CLEARED = "contain NaN or Inf. Setting to None"


def _reports(line: str) -> Iterator[Report]:
    found = _EPOCH.search(line) or _BAR.search(line)
    if found and (loss := _loss(line)) is not None:
        place = f"epoch {found[1]}" if found.re is _EPOCH else f"batch {found[1]}"
        yield Report(place, loss)
        loss = _held_out(line)
        if loss is not None:
            yield Report(place, loss, is_evaluation=True)


TRAINER = Trainer(
    "SpeechBrain",
    r"speechbrain|epoch: \d+.* - train loss: .* - valid loss",
    _reports,
    "python train.py hparams.yaml",
    lambda line: Skip() if _IGNORED in line or _CLEARED in line else None,
    [
        Message(_IGNORED, "The loss of that batch was not finite, and the run went on."),
        Message(_CLEARED, "The gradient of that weight was dropped, and the run went on."),
        Message("Parameter is not finite", "A weight is not finite, which no later update can undo.", is_fatal=True),
        Message("patience is exhausted", "Too many losses of one epoch were not finite.", is_fatal=True),
    ],
)
