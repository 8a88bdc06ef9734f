"""fairseq, in its simple, JSON and progress-bar formats, with or without timestamps."""

import re
from collections.abc import Iterator

from nanbench.explain.events import Message, Probe, Report, Skip, Trainer, first, named

_updates = first(r"num_updates\W+(\d+)")
_EVALUATION = re.compile(r"""valid on '|"(?!train_)\w+_num_updates"|\| (?:valid|dev)\w* \|""")
_loss = named("loss", "train_loss")
_norm = named("(?:train_)?gnorm")
_scale = named("(?:train_)?loss_scale")
_held_out_loss = named("loss", r"(?<=\")[\w-]+?_loss")
_new_scale = named("setting (?:loss )?scale to(?: to)?")
_PROBE = re.compile(r"(NaN|Inf) detected in output of ([\w.]*),.*?\b(forward|backward)\b")


def _reports(line: str) -> Iterator[Report]:
    update = _updates(line)
    if update:
        is_evaluation = bool(_EVALUATION.search(line))
        loss = (_held_out_loss if is_evaluation else _loss)(line)
        if loss is not None:
            yield Report(f"update {update}", loss, _norm(line), _scale(line), is_evaluation=is_evaluation)


def _warnings(line: str) -> Skip | Probe | None:
    probe = _PROBE.search(line)
    if probe:
        return Probe(probe[2], probe[1] == "Inf" and probe[3] == "forward")
    if "overflow detected" in line and (scale := _new_scale(line)) is not None:
        return Skip(scale)
    return None


TRAINER = Trainer(
    "fairseq",
    r"num_updates|fairseq\.trainer",
    _reports,
    "fairseq-train …",
    _warnings,
    [
        Message("overflow detected", "The scaler skipped an update, and halved the loss scale. A few are normal."),
        Message(
            "Minimum loss scale reached",
            "Every update overflowed until the scale hit its floor, so the value does not depend on the scale. "
            "It usually first appears in the forward pass, where a lower rate or clipping need not help.",
            is_fatal=True,
        ),
        Message("gradients are Nan/Inf", "A gradient was not finite, with no scaler to skip it.", is_fatal=True),
        Message("detected in output of", "fairseq ran the failing batch again, with hooks on its modules."),
    ],
)
