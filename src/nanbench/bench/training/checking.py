"""A run's checks on held-out data, each of which keeps a checkpoint."""

from pathlib import Path
from typing import Any

from nanbench.bench.config.learning import Span
from nanbench.bench.data.batching import Examples
from nanbench.bench.records import HeldOut
from nanbench.bench.training.evaluation import Evaluator
from nanbench.bench.training.kept import SavedCheckpoints
from nanbench.bench.training.loop import Trainer
from nanbench.bench.training.pretrained import PRETRAINED_FILE
from nanbench.tensor_files import save


class Checker:
    """The trainer calls it at each check.

    It measures the held-out loss, and keeps the best and the recent checkpoints.
    """

    def __init__(self, trainer: Trainer, examples: dict[str, Examples], fingerprint: str, out: Path) -> None:
        self._trainer = trainer
        self._examples = examples
        self._fingerprint = fingerprint
        self._out = out
        self.kept = SavedCheckpoints(out)

    def measure(self) -> tuple[HeldOut | None, bool]:
        """Returns the held-out loss of the stage that the run is in, and whether it is finite."""
        trainer = self._trainer
        validation = self._examples["validation"]
        evaluator = Evaluator(trainer.spec, trainer.model, trainer.device)
        stage = trainer.spec.config.pretraining
        if stage and trainer.is_pretraining:
            check = evaluator.held_out_pretraining(validation, stage.batches.crop)
            return check, check is None or check.loss is not None
        return evaluator.held_out(self._examples["train"], validation)

    def __call__(self) -> None:
        self.note(self.measure()[0])

    def note(self, check: HeldOut | None) -> None:
        trainer = self._trainer
        config = self._trainer.spec.config
        history = trainer.history
        if check:
            history.note_check(check)
        if trainer.ranks.leads:
            start = trainer.spec.parent.update + 1 if trainer.spec.parent else 0
            best = history.best_check(max(start, 0 if trainer.is_pretraining else config.pretraining_updates))
            self.kept.add(history.updates, self._state(), best)

    def keep_pretrained(self) -> None:
        if self._trainer.ranks.leads:
            save(self._state(), self._out / PRETRAINED_FILE)

    def _state(self) -> dict[str, Any]:
        spec = self._trainer.spec
        return self._trainer.state() | {"key": spec.key, "data": self._fingerprint, "pretraining": spec.pretraining_key}

    @property
    def last_finite(self) -> HeldOut | None:
        check = self._trainer.history.last_check
        return HeldOut(**check) if check else None

    @property
    def has_learned(self) -> bool:
        check = self.last_finite
        if check is None:
            return False
        span = Span.of(self._trainer.spec.recipe, check.baseline_loss, pretraining=check.pretraining)
        return span.is_learned(check.loss)
