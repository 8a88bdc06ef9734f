"""WeNet, which logs single batches."""

import math
import re
from collections.abc import Iterator

from nanbench.explain.events import Report, Trainer, first, named

_BATCH = re.compile(r"\bTRAIN\b.*?Batch (\d+)/(\d+) ")
_EPOCH = re.compile(r"Epoch (\d+) .*?CV info")
_loss = named("loss")
_ctc = named("loss_ctc")
_attention = named("loss_att")
_held_out = named("cv_loss")
_norm = named("grad_norm")
_rank = first(r"rank (\d+)")


def _reports(line: str) -> Iterator[Report]:
    found = _BATCH.search(line)
    if found and (loss := _loss(line)) is not None:
        is_ctc_alone = _ctc(line) == math.inf and math.isfinite(_attention(line) or 0)
        yield Report(
            f"epoch {found[1]}, batch {found[2]}", loss, _norm(line), rank=_rank(line), is_ctc_alone=is_ctc_alone
        )
    elif (found := _EPOCH.search(line)) and (loss := _held_out(line)) is not None:
        yield Report(f"epoch {found[1]}", loss, is_evaluation=True)


TRAINER = Trainer("WeNet", r"\bTRAIN\b.*Batch \d+/\d+ .*rank \d|CV info", _reports, "python wenet/bin/train.py …")
