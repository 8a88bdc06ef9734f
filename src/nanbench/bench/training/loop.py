"""The one training loop. It knows no model by name."""

import copy
import math
import sys
import time
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch

from nanbench.bench.config.run_spec import RunSpec
from nanbench.bench.config.schema import Stage
from nanbench.bench.corpora.clip import SAMPLE_RATE
from nanbench.bench.data.batching import Examples, TrainingBatches
from nanbench.bench.data.loading import Loader, on_device
from nanbench.bench.models.system import Step, System
from nanbench.bench.progress import progress
from nanbench.bench.runtime import devices, machine
from nanbench.bench.runtime.ranks import ALONE, Ranks
from nanbench.bench.seeds import seed_of
from nanbench.bench.training.failures import Failure
from nanbench.bench.training.history import History
from nanbench.bench.training.optimiser import load_state
from nanbench.bench.training.peaks import Drift
from nanbench.bench.training.schedule import rate_share
from nanbench.bench.training.update import Updater
from nanbench.errors import InputError
from nanbench.precision.scaling import LossScaler
from nanbench.tensor_files import load, save

_CURVE_POINTS = 25
_ROLLBACK_POINTS = 10
_MIN_INTERVAL = 5  # updates between two points of either kind
_WARM_UP_ATTEMPTS = 3  # are not timed
_MAX_NONFINITE_STREAK = 50
_SAVE_SPACING = 2  # a checkpoint that takes over half a second to write stretches the interval in proportion
Hook = Callable[[], None] | None


class Trainer:
    """A trainer takes one run through its stages, and keeps its history.

    Make it, `restore` or `start_from` a state if there is one, and call `train`. That goes on from its own checkpoint.
    """

    def __init__(
        self,
        spec: RunSpec,
        model: System,
        examples: Examples,
        device: torch.device,
        ranks: Ranks = ALONE,
        workers: int = 0,
    ) -> None:
        self.spec = spec
        self.model = model
        self.examples = examples
        self.device = device
        self.ranks = ranks
        self.updater = Updater(spec, model, device, ranks)
        self.history = History()
        self._workers = workers
        self.failure: Failure | None = None  # of the latest update, which may be a scaler's usual skip
        self.first_failure: Failure | None = None  # that no loss scale was there to absorb
        self._pretraining_updates = spec.config.pretraining_updates
        self._safe_state: dict[str, Any] | None = None
        self._attempts_here, self._drift = 0, Drift(model, self.updater.master.weights, spec.config.drift)
        self._enter_stage()

    def train(
        self, checkpoint: Path, checkpoint_seconds: float, check: Hook = None, pretrained: Hook = None
    ) -> str | None:
        """Runs to its end, from the checkpoint if there is one. Returns why it ended in NaN, or None."""
        if checkpoint.exists():
            saved = load(checkpoint)
            self.restore(saved)
            self._safe_state = saved["safe_state"]
            if saved.get("first_failure"):
                self.first_failure = Failure.from_plain(saved["first_failure"])
            if self.ranks.leads:
                print(f"{self.spec.name}: going on from update {self.history.updates}", file=sys.stderr)
        if len(set(self.ranks.gather((self.spec.key, self.history.attempts)))) > 1:
            raise InputError(f"{checkpoint.parent}: every process must see this folder, and get the same arguments.")
        self.history.note_machine(machine.hardware(self.device, self.ranks.size))
        config = self.spec.config
        next_save = time.monotonic() + checkpoint_seconds
        self.model.train()
        with progress(self.spec.name, config.last_update, silent=not self.ranks.leads) as show:
            while self.history.updates < config.last_update:
                if check and self._is_check_due():
                    check()
                    self.model.train()
                is_due = self._is_due(_ROLLBACK_POINTS) or self._safe_state is None
                if config.rollbacks and is_due and self.failure is None:
                    self._safe_state = copy.deepcopy(self.state())
                was_pretraining = self._pretraining
                reason = self._attempt()
                if reason:
                    if self.history.rollbacks >= config.rollbacks:
                        return reason
                    self._roll_back()
                if pretrained and was_pretraining and not self._pretraining:
                    pretrained()
                show(self.history.updates, f"loss {self.history.final_loss or math.nan:.3g}")
                if self.ranks.leads and self.failure is None and (now := time.monotonic()) >= next_save:
                    self._save(checkpoint)
                    next_save = now + checkpoint_seconds * max(1, _SAVE_SPACING * (time.monotonic() - now))
        return self._nonfinite_weight()

    def _save(self, checkpoint: Path) -> None:
        first_failure = self.first_failure and self.first_failure.to_plain()
        save(self.state() | {"safe_state": self._safe_state, "first_failure": first_failure}, checkpoint)

    def start_from(self, state: dict[str, Any]) -> None:
        """Takes another run's weights, moments and place in the data, whatever dtype that held its weights in."""
        scaler = state["scaler"]
        own = asdict(self.updater.scaler)
        if scaler["applied"] == own["applied"]:
            own |= {name: scaler[name] for name in ("level", "clean_updates")}
        history = asdict(History(**state["history"]).for_fork())
        self.restore(state | {"scaler": own, "history": history})

    def stop_loading(self) -> None:
        self._loader.close()

    @property
    def is_pretraining(self) -> bool:
        return self._pretraining

    @property
    def batch_key(self) -> str:
        """This says where the settings of the batches in hand are."""
        return "pretraining.batches" if self._pretraining else "batches"

    def _enter_stage(self) -> None:
        config = self.spec.config
        history = self.history
        self._pretraining = history.updates < self._pretraining_updates
        self._stage: Stage = config.pretraining if config.pretraining and self._pretraining else config
        order = seed_of(self.spec.seed, self._pretraining, history.rollbacks)
        self._batches = TrainingBatches(self.examples, self._stage.batches, order)
        self._count = self._stage.batches.accumulate * self._stage.batches.enlarge
        self._loader = Loader(self._batches, self.ranks.share(self._count), self._count, self.device, self._workers)
        self.updater.start_stage(self._stage.optimiser)

    def _is_due(self, times: int) -> bool:
        return self.history.updates % max(_MIN_INTERVAL, math.ceil(self.spec.config.updates / times)) == 0

    def _is_check_due(self) -> bool:
        history = self.history
        is_new = all(update != history.updates for update, _ in history.checks[-1:])
        return history.updates % self.spec.config.check_interval == 0 and is_new

    def _rate(self, update: int, updates: int) -> float:
        """Returns the rate at this update of the stage, counted from 1."""
        own = self._stage.optimiser.learning_rate * self._stage.optimiser.rate_factor
        stress = self.spec.stress
        return own * stress * rate_share(self._stage.schedule, update, updates)

    def _attempt(self) -> str | None:
        """Tries one update. If it is skipped its batches are dropped, and the schedule stands still."""
        history = self.history
        config = self.spec.config
        scaler = self.updater.scaler
        started = time.perf_counter()
        first = 0 if self._pretraining else self._pretraining_updates
        length = (self._pretraining_updates if self._pretraining else self.spec.config.updates) - first
        rate = self._rate(history.updates - first + 1, length)
        step = Step(self._pretraining, (history.updates - first) / length)
        batches = self._loader.draw(history.attempts, step.progress)
        (audio_seconds,) = self.ranks.total(sum(int(batch["samples"].sum()) for batch in batches) / SAMPLE_RATE)

        on_curve = self._is_due(_CURVE_POINTS) or history.updates + 1 == config.last_update
        sampled = on_curve or self.failure is not None
        update = history.updates + 1
        scale = scaler.scale
        moved = [on_device(batch, self.device) for batch in batches]
        result = self.updater.update(moved, step, rate, seed_of(self.spec.seed, history.attempts), sampled=sampled)
        self.failure = result.failure
        if self.failure and self.ranks.size > 1:  # the diagnosis needs the other ranks' batches too
            numbers = range(history.attempts * self._count, (history.attempts + 1) * self._count)
            everyones = [on_device(self._batches.batch(number, step.progress), self.device) for number in numbers]
            self.failure = replace(self.failure, batches=everyones)
        peaks = self.ranks.largest(result.peaks) if sampled else {}
        fault = not math.isfinite(result.loss) or (not result.applied and (not scaler.applied or scaler.at_floor))
        history.count(result.loss, applied=result.applied, fault=fault)
        if fault and self.failure and self.first_failure is None:
            self.first_failure = self.failure.with_weights_of(self.model)
        history.note_peaks(peaks)
        self._count_time(started, audio_seconds if result.applied and not sampled else None)

        reason = self._reason_to_end(result.state_norm) if sampled or self.failure else None
        if reason or (on_curve and result.applied):
            point = {"update": update, "loss": result.loss, "loss_scale": scale, "gradient_norm": result.gradient_norm}
            history.points.append(point | peaks | self._drift.read())
        if self._pretraining and history.updates == self._pretraining_updates:
            history.recent_losses = []
            self._enter_stage()
        return reason

    def _count_time(self, started: float, audio_seconds: float | None) -> None:
        devices.wait_for(self.device)  # a remedy may have queued work after the update's own wait
        seconds = time.perf_counter() - started
        self.history.training_seconds += seconds
        self._attempts_here += 1
        if audio_seconds and self._attempts_here > _WARM_UP_ATTEMPTS:
            self.history.timed_seconds += seconds
            self.history.timed_audio_seconds += audio_seconds

    def _reason_to_end(self, state_norm: float | None) -> str | None:
        scaler = self.updater.scaler
        may_be_spoilt = state_norm is None or not math.isfinite(state_norm)
        if may_be_spoilt and (reason := self._nonfinite_weight()):
            return reason
        if scaler.at_floor and scaler.applied:
            return "the loss scale reached its floor"
        if scaler.at_floor:
            if self.history.skipped_updates == 1:
                return "a gradient is not finite"
            return "the gradients stayed non-finite"
        if self.history.nonfinite_streak >= _MAX_NONFINITE_STREAK:
            return "the loss stayed non-finite"
        return None

    def _nonfinite_weight(self) -> str | None:
        """No later update can mend a weight. A buffer ends no run: it counts only if it spoils a loss."""
        for name, weight in self.model.named_parameters():
            if not weight.isfinite().all():
                return f"the weight {name} is not finite"
        return None

    def _roll_back(self) -> None:
        """Goes back to the last good state, and on with another data order. The failures stay on the record."""
        assert self._safe_state is not None
        safe = copy.deepcopy(self._safe_state)
        kept = {name: safe["history"].get(name, []) for name in ("updates", "recent_losses", "points", "checks")}
        kept["last_check"] = safe["history"].get("last_check")
        safe["history"] = asdict(self.history) | kept | {"rollbacks": self.history.rollbacks + 1, "nonfinite_streak": 0}
        self.restore(safe)
        self.failure = None

    def state(self) -> dict[str, Any]:
        return {
            "model": self.model.state_dict(),
            "master": self.updater.master.state_dict(),
            "optimiser": {"state": self.updater.optimiser.state_dict()["state"]},
            "scaler": asdict(self.updater.scaler),
            "history": asdict(self.history),
        }

    def _widest_weights(self, state: dict[str, Any]) -> list[torch.Tensor]:
        """Returns a checkpoint's weights, with its fp32 copy in place of a half one wherever it kept copies."""
        copies = iter(state["master"])
        saved = [state["model"][name] for name, _ in self.model.named_parameters()]
        return [weight if weight.dtype == torch.float32 else next(copies, weight) for weight in saved]

    def restore(self, state: dict[str, Any]) -> None:
        self.history = History(**state["history"])
        self._enter_stage()
        self.model.load_state_dict(state["model"])
        self.updater.master.set_weights(self._widest_weights(state))
        load_state(self.updater.optimiser, state["optimiser"])
        self.updater.scaler = LossScaler(**state["scaler"])
