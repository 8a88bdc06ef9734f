"""Diagnosing a run that ended in NaN, and saving its incident."""

from collections.abc import Iterable
from itertools import islice
from pathlib import Path

from torch import Tensor, nn

from nanbench.bench.data.loading import on_device
from nanbench.bench.models.system import Batch, System
from nanbench.bench.seeds import seed_torch
from nanbench.bench.training.failures import Failure
from nanbench.bench.training.loop import Trainer
from nanbench.diagnosis.incidents import Incident
from nanbench.diagnosis.reruns import LossFunction, Rerun, Trial
from nanbench.findings.diagnosis import Diagnosis, not_run
from nanbench.tracing.state import left_as_found, random_state

_MOST_HELD_OUT_BATCHES = 100
Attempt = tuple[LossFunction, Batch]


def post_mortem(trainer: Trainer, held_out: Iterable[Batch], out: Path) -> Diagnosis:
    """A diagnosis needs more memory than training did, and the run's record must be written with or without one."""
    trainer.updater.optimiser.state.clear()
    try:
        if trainer.first_failure is None:
            return _diagnose_evaluation(trainer, held_out, out)
        diagnosis = _diagnose_update(trainer, trainer.first_failure, out)
        # A later phase of the first failing update may have moved the weights, so that it passes now.
        if diagnosis.replay != "failed" and trainer.failure:
            return _diagnose_update(trainer, trainer.failure, out)
        return diagnosis
    except (RuntimeError, MemoryError) as error:
        return not_run(trainer.spec.number_format, "loss", Trial.stopped_by(error).obstacle or str(error))


def _diagnose_update(trainer: Trainer, failure: Failure, out: Path) -> Diagnosis:
    with left_as_found(trainer.model):
        trainer.model.train()
        failure.put_back(trainer.model)
        _set_aside_running_statistics(trainer.model)
        attempts = [
            (_failing_loss(trainer, failure, number), on_device(batch, trainer.device))
            for number, batch in enumerate(failure.batches)
        ]
        return _diagnose_first_failing(trainer, attempts, failure.scale, out)


def _diagnose_evaluation(trainer: Trainer, held_out: Iterable[Batch], out: Path) -> Diagnosis:
    """No update failed, so the fault is in the state or in evaluation, and held-out batches show it."""
    with left_as_found(trainer.model):
        trainer.model.eval()
        batches = islice(held_out, _MOST_HELD_OUT_BATCHES)
        attempts: list[Attempt] = [(_held_out_loss, on_device(batch, trainer.device)) for batch in batches]
        return _diagnose_first_failing(trainer, attempts, 1.0, out)


def _diagnose_first_failing(trainer: Trainer, attempts: list[Attempt], scale: float, out: Path) -> Diagnosis:
    spec = trainer.spec
    model = trainer.model
    precision = spec.number_format
    seed_torch(trainer.device, "held out")
    failing = (
        each for each in attempts if not Rerun(model, *each, precision, scale, spec.is_whole_model).trial().passed
    )
    loss_fn, batch = next(failing, attempts[0])
    incident = Incident.of(model, batch, random_state(), precision, scale)
    try:
        diagnosis = incident.diagnose(model, loss_fn)
    except Exception as error:  # the incident is saved even so
        diagnosis = not_run(incident.precision, "loss", Trial.stopped_by(error).obstacle or "")
    step = trainer.history.first_nonfinite_update or trainer.history.attempts
    incident.save(out, {"cell": spec.name, "step": step, "spoilt": diagnosis.spoilt}, diagnosis)
    return diagnosis


def _set_aside_running_statistics(model: nn.Module) -> None:
    """A training step never reads them, so their overflow is not why it failed."""
    for module in model.modules():
        if isinstance(module, nn.modules.batchnorm._NormBase) and module.training and module.track_running_stats:
            module.momentum = 0.0
            for statistic in module.buffers():
                statistic.nan_to_num_(1, 1, 1)


def _failing_loss(trainer: Trainer, failure: Failure, number: int) -> LossFunction:
    """Gives the loss of this batch of the update, in the phase that failed, with the same dropout."""

    def loss_fn(model: System, batch: Batch) -> Tensor:
        losses = model.losses(batch, failure.step)
        for phase in range(failure.phase + 1):
            seed_torch(trainer.device, failure.seed, number, phase)
            loss = trainer.updater.with_added_terms(next(losses), model)
        return loss.total

    return loss_fn


def _held_out_loss(model: System, batch: Batch) -> Tensor:
    return model.held_out_loss(batch).total.detach()
