"""Lightning and NeMo: their progress bars, and what their checkpoint callback says."""

import re
from collections.abc import Iterator

from nanbench.explain.events import NUMBER, Message, Report, Skip, Trainer, named

_BAR = re.compile(r"Epoch (\d+)(?:/\d+)?[: ].*?(\d+)/(?:\d+|\?|--).*loss\w*[=:]")
_CALLBACK = re.compile(rf"Epoch (\d+), global step \d+: '?val\w*loss'? reached {NUMBER}")
_loss = named("loss(?:_step)?", "(?:reduced_)?train(?:ing)?[_/]loss(?:_step)?", "loss/train")
_held_out = named(r"val(?:id(?:ation)?)?[_/]loss(?:_epoch)?", "loss/val")
_norm = named("grad_norm", r"grad_2\.0_norm_total")
_ZEROED = "detected inf or nan values in gradients"


def _reports(line: str) -> Iterator[Report]:
    found = _CALLBACK.search(line)
    if found:
        yield Report(f"epoch {found[1]}", float(found[2]), is_evaluation=True)
    elif found := _BAR.search(line):
        loss = _loss(line)
        if loss is not None:
            yield Report(f"epoch {found[1]}, batch {found[2]}", loss, _norm(line))
        if "val" in line and (loss := _held_out(line)) is not None:
            yield Report(f"epoch {found[1]}", loss, is_evaluation=True)


TRAINER = Trainer(
    "Lightning",
    r"v_num=|, global step \d+: ",
    _reports,
    warnings=lambda line: Skip() if _ZEROED in line else None,
    messages=[
        Message(_ZEROED, "The model set its gradients to zero, which skips that update."),
        Message("is not finite. Previous best value", "Early stopping met a non-finite metric.", is_fatal=True),
    ],
)
