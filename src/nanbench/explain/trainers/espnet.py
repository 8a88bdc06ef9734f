"""ESPnet 2. Its means leave non-finite values out, so only its warnings show a skipped update."""

import math
import re
from collections.abc import Iterator

from nanbench.explain.events import Message, Report, Skip, Trainer, first, named

_BATCHES = re.compile(r"(\d+)epoch:train:(\d+)-(\d+)batch:")
_EPOCH = re.compile(r"(\d+)epoch results:.*\[valid\](.*)")
_loss = named("loss", "generator_loss")
_norm = named("grad_norm")
_scale = named("loss_scale")
_step_time = named(r"\w*optim_step_time")
_rank = first(r"^\[[^]]*:(\d+)/\d+\]")


def _reports(line: str) -> Iterator[Report]:
    found = _BATCHES.search(line)
    if found and (loss := _loss(line)) is not None:
        seconds = _step_time(line)
        count = int(found[3]) - int(found[2]) + 1
        has_stepped = seconds is not None and math.isfinite(seconds) if "backward_time" in line else None
        place = f"epoch {found[1]}, batch {found[3]}"
        yield Report(place, loss, _norm(line), _scale(line), _rank(line), batches=count, has_stepped=has_stepped)
    elif (found := _EPOCH.search(line)) and (loss := _loss(found[2])) is not None:
        yield Report(f"epoch {found[1]}", loss, is_evaluation=True)


_NAN_LOSS = "NaN loss in batch"
_TOO_LONG = "Most likely their text is longer than their subsampled input."
TRAINER = Trainer(
    "ESPnet",
    r"\depoch:train:\d+-\d+batch|\depoch results:",
    _reports,
    "python -m espnet2.bin.asr_train …",
    lambda line: Skip(rank=_rank(line)) if "The grad norm is" in line or _NAN_LOSS in line else None,
    [
        Message("The grad norm is", "That update was skipped. Under AMP a few are the scaler's normal skips."),
        Message(_NAN_LOSS, "That batch was left out."),
        Message("samples got nan grad", f"Some samples give CTC a NaN gradient, and were left out. {_TOO_LONG}"),
        Message("this mini-batch got nan grad", f"Every sample of a batch gives CTC a NaN gradient. {_TOO_LONG}"),
        Message("The gradients at all steps are invalid", "Every update of an epoch was skipped.", is_fatal=True),
    ],
)
