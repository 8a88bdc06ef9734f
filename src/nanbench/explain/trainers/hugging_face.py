"""The Hugging Face Trainer: the dictionaries that it prints, and the entries of its trainer_state.json."""

from collections.abc import Iterator

from nanbench.explain.events import Report, Trainer, first, named

_epoch = first(r"""['"]epoch['"]: ['"]?([\d.e-]+)""")
_step = first(r"""['"]step['"]: ['"]?(\d+)""")
_loss = named("(?<=['\"])loss")
_held_out = named(r"(?<=['\"])eval_(?:\w+_)?loss")
_norm = named("grad_norm")


def _reports(line: str) -> Iterator[Report]:
    if "{'" in line and (epoch := _epoch(line)):
        step = _step(line)
        place = f"step {step}" if step else f"epoch {epoch}"
        loss = _loss(line)
        if loss is not None:
            yield Report(place, loss, _norm(line), hides_nan=True)
        elif (loss := _held_out(line)) is not None:
            yield Report(place, loss, is_evaluation=True)


TRAINER = Trainer("the Trainer", r"'learning_rate': .*'epoch': |\"log_history\"", _reports)
