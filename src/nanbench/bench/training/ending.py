"""What is done once training has stopped: scoring the model, or finding out why it failed."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from nanbench.bench.data.batching import Examples
from nanbench.bench.records import HeldOut, Score
from nanbench.bench.training.checking import Checker
from nanbench.bench.training.evaluation import Evaluator
from nanbench.bench.training.loop import Trainer
from nanbench.bench.training.post_mortem import post_mortem
from nanbench.findings.diagnosis import Diagnosis

_SECONDS_IN_A_BATCH = 60  # of held-out speech, for a diagnosis


@dataclass(frozen=True)
class Ending:
    """These are the fields of a record that say how its run ended."""

    outcome: Literal["finished", "diverged", "stalled"]
    reason: str | None = None
    held_out: HeldOut | None = None
    scores: list[Score] = field(default_factory=list)


def evaluate(trainer: Trainer, checker: Checker, examples: dict[str, Examples], out: Path) -> Ending:
    held_out, is_finite = checker.measure()
    checker.note(held_out)
    if not is_finite:
        return Ending("diverged", "the held-out loss is not finite", held_out)
    if held_out is None:
        return Ending("finished")
    # A model that has only been pre-trained recognises nothing yet.
    scores = [] if held_out.pretraining else _scores(trainer, examples, out)
    if held_out.loss is not None and held_out.loss < held_out.baseline_loss:
        return Ending("finished", None, held_out, scores)
    return Ending("stalled", f"no better on held-out data than {held_out.baseline}", held_out, scores)


def _scores(trainer: Trainer, examples: dict[str, Examples], out: Path) -> list[Score]:
    config = trainer.spec.config
    evaluator = Evaluator(trainer.spec, trainer.model, trainer.device)
    scores = []
    if not config.sweep:
        for babble in (None, *config.decoding.babble_db):
            scores += evaluator.scores("test", examples["test"], babble, out)
    return scores + evaluator.scores("validation", examples["validation"], None, out)


def find_cause(trainer: Trainer, validation: Examples, out: Path) -> Diagnosis:
    batches = (batch for _, batch in validation.in_order(validation.usable(), _SECONDS_IN_A_BATCH))
    return post_mortem(trainer, batches, out / "incident")
