"""Diagnosing a diverged cell, and saving its incident."""

from collections.abc import Iterable
from itertools import islice
from pathlib import Path

import torch
from torch import Tensor

from nanbench.bench.data.loading import on_device
from nanbench.bench.models.system import Batch, System
from nanbench.bench.seeds import seed_torch
from nanbench.bench.training.loop import Trainer
from nanbench.bench.training.update import Failure
from nanbench.diagnosis.reruns import LossFunction, Rerun, Trial
from nanbench.diagnosis.state import left_as_found, random_state
from nanbench.findings.diagnosis import Diagnosis, not_run
from nanbench.monitor.incidents import Incident


def _failing_loss(failure: Failure, number: int, device: torch.device) -> LossFunction:
    """The loss of this batch of the update, in the phase that failed, with the same dropout."""

    def loss_fn(model: System, batch: Batch) -> Tensor:
        losses = model.losses(batch, failure.step)
        for phase in range(failure.phase + 1):
            seed_torch(device, failure.seed, number, phase)
            loss = next(losses)
        return loss.total

    return loss_fn


def _held_out_loss(model: System, batch: Batch) -> Tensor:
    return model.held_out_loss(batch).total.detach()


def post_mortem(trainer: Trainer, held_out: Iterable[Batch], out: Path) -> Diagnosis:
    """A diagnosis needs more memory than training did, and the run's record must be written with or without one."""
    trainer.updater.optimiser.state.clear()
    try:
        return _diagnosed(trainer, held_out, out)
    except (RuntimeError, MemoryError) as error:
        return not_run(trainer.cell.precision, "loss", Trial.stopped_by(error).obstacle or str(error))


def _diagnosed(trainer: Trainer, held_out: Iterable[Batch], out: Path) -> Diagnosis:
    """If no update failed, the fault is in the state or in evaluation, and held-out batches show it."""
    cell, model, failure = trainer.cell, trainer.model, trainer.failure
    if failure and not all(buffer.isfinite().all() for buffer in failure.buffers):
        failure = None  # a buffer was spoilt earlier, and this update, perhaps a scaler's usual skip, only showed it
    with left_as_found(model):
        if failure:
            for buffer, before in zip(model.buffers(), failure.buffers, strict=True):
                buffer.copy_(before)
            steps = [
                (_failing_loss(failure, number, trainer.device), batch) for number, batch in enumerate(failure.batches)
            ]
        else:
            model.eval()
            steps = [(_held_out_loss, on_device(batch, trainer.device)) for batch in islice(held_out, 100)]
        scale, whole_model = failure.scale if failure else 1.0, cell.config.half == "whole-model"
        seed_torch(trainer.device, "held out")
        failing = (step for step in steps if not Rerun(model, *step, cell.precision, scale, whole_model).trial().passed)
        loss_fn, batch = next(failing, steps[0])
        incident = Incident.of(model, batch, random_state(), cell.precision, scale)
        diagnosis = incident.diagnose_safely(model, loss_fn)
        incident.save(out, {"cell": cell.name, "step": trainer.history.attempts, "spoilt": diagnosis.spoilt}, diagnosis)
    return diagnosis
