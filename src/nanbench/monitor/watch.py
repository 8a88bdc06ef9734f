"""`nanbench.Watch`: the monitor's front end for three lines in a user's own loop."""

import os
import warnings
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from nanbench.detectors.detector import Notice
from nanbench.diagnosis.batches import copied
from nanbench.diagnosis.experiments import LOWEST_SCALE
from nanbench.diagnosis.progress import showing_progress
from nanbench.diagnosis.ranges import ModuleRange, RangeMeter
from nanbench.diagnosis.reruns import LossFunction
from nanbench.diagnosis.snapshot import Snapshot
from nanbench.diagnosis.state import is_finite, is_spoilt, random_state
from nanbench.monitor.incidents import Incident, free_folder
from nanbench.monitor.models import Models
from nanbench.monitor.monitor import Ending, Monitor, Pass
from nanbench.monitor.notices import case_of_notice, finding_of
from nanbench.monitor.ranks import Ranks, own_rank
from nanbench.monitor.tape import Parts
from nanbench.precision import emulation
from nanbench.precision.nested import tensors_in
from nanbench.precision.policy import dtype_of
from nanbench.precision.scaling import SUNK_SCALE
from nanbench.precision.wrappers import unwrapped

_SPOILT = {Ending.LOSS: "loss", Ending.BUFFERS: "buffers", Ending.GRADIENTS: "gradients", Ending.UNDERFLOW: "stall"}


def _warn(text: object) -> None:
    warnings.warn(str(text), RuntimeWarning, stacklevel=4)


class Watch:
    """Call `before(batch)` ahead of the forward pass, and `after(loss)` between the backward pass and the step.

    Given `loss_fn`, each incident is diagnosed on the spot. `scaler` is a GradScaler, or anything with its
    `get_scale()`. With `stop`, a failure raises FloatingPointError, on every rank together. Headroom is sampled
    every `sample_every` steps, and the latest sample is in `headroom`.
    """

    def __init__(
        self,
        model: nn.Module,
        loss_fn: LossFunction | None = None,
        *,
        precision: str = "fp16",
        scaler: Any = None,
        folder: str | os.PathLike[str] = "incidents",
        max_incidents: int = 3,
        stop: bool = False,
        sample_every: int | None = 200,
    ) -> None:
        self.headroom: dict[str, ModuleRange] = {}
        self._model, self._loss_fn, self._scaler = unwrapped(model), loss_fn, scaler
        self._precision, self._dtype = precision, dtype_of(precision)
        self._folder, self._max_incidents = Path(folder), max_incidents
        self._stop, self._sample_every, self._group = stop, sample_every, getattr(model, "process_group", None)
        self._parts, self._monitor, self._sampling = Parts.of(model), Monitor(self._tell), ExitStack()
        self._monitor.may_sample = bool(sample_every) and not self._parts.is_compiled
        self._has_failed, self._emulated_blocks, self._told = False, 0, set[object]()
        self._meter: RangeMeter | None = None
        self._kept: tuple[Any, Snapshot, dict[str, Any], list[Tensor]] | None = None

    def before(self, batch: Any) -> None:
        self._sampling.close()  # in case the last step never reached `after`
        monitor, self._emulated_blocks, self._meter = self._monitor, emulation.blocks_entered(), None
        self._kept = (
            copied(batch),
            Snapshot(self._parts.remembering),
            random_state(),
            monitor.gradients_left(self._parts.weights),
        )
        if self._sample_every and monitor.run.step % self._sample_every == 0:
            self._meter = RangeMeter(self._dtype)
            self._sampling.enter_context(self._meter.measuring(self._model))
            monitor.run.ask_for_sample(0)
        monitor.begin_forward(max((tensor.numel() for tensor in tensors_in(batch)), default=0))
        self._sampling.enter_context(monitor.observing())

    def after(self, loss: Tensor) -> Path | None:
        """Returns the incident's folder, if this step failed and was saved."""
        self._sampling.close()
        if self._kept is None:
            raise RuntimeError("Call watch.before(batch) ahead of each forward pass.")
        (batch, snapshot, randomness, left), self._kept = self._kept, None
        monitor, step, saved = self._monitor, self._monitor.run.step, None
        one = Pass(loss.detach(), self._scale(), self._parts.weights, [snapshot])
        monitor.before_backward(one)
        # The script may have cleared them since.
        one.left, endings = (
            [each for each in left if each.grad is not None and not is_finite(each.grad)],
            list[Ending](),
        )
        monitor.after_backward(one, endings.append)
        monitor.end_update(step + 1, float("nan"))
        monitor.readings.read(leaving=0)
        spoilt, incident = None, None
        if endings[0] is not Ending.HEALTHY and endings[0] is not Ending.SKIP:
            incident = self._incident(batch, snapshot, randomness, 1.0 if one.scale is None else float(one.scale))
            spoilt = _SPOILT.get(endings[0]) or self._of_doubtful_skip(incident)
        # The ranks agree before any of them writes or raises. Without `stop` they never speak, so none can wait.
        anywhere = self._stop and (
            Ranks(self._group, loss.device, False).anywhere(bool(spoilt)) if own_rank() is not None else spoilt
        )
        if incident and spoilt and not self._follows(incident):
            saved = self._save(incident, step, spoilt)
        elif self._meter and not spoilt:
            self.headroom = self._meter.ranges()
        self._has_failed |= spoilt is not None
        if anywhere:
            what = f"a non-finite value reached the {spoilt}" if spoilt else "another rank failed"
            raise FloatingPointError(f"Step {step}: {what}. See {saved or self._folder}.")
        return saved

    def _scale(self) -> Tensor | float | None:
        if not (self._scaler and getattr(self._scaler, "is_enabled", lambda: True)()):
            return None
        on_device = getattr(self._scaler, "_scale", None)  # `get_scale` would wait for it
        return on_device if isinstance(on_device, Tensor) else float(self._scaler.get_scale())

    def _incident(self, batch: Any, snapshot: Snapshot, randomness: dict[str, Any], scale: float) -> Incident:
        """On a CPU, torch's own autocast rounds in other places than `nanbench.autocast`."""
        is_stock = self._dtype != torch.float32 and self._emulated_blocks == emulation.blocks_entered()
        is_stock &= all(weight.is_cpu for weight in self._parts.weights)
        now = Snapshot(self._parts.remembering)
        try:
            snapshot.restore()
            return Incident.of(self._model, batch, randomness, self._precision, scale, is_stock)
        finally:
            now.restore()

    def _of_doubtful_skip(self, incident: Incident) -> str | None:
        """Without `loss_fn` a lower scale cannot be tried, so it counts once the scale has sunk to its floor."""
        if incident.loss_scale <= (SUNK_SCALE if self._loss_fn else LOWEST_SCALE):
            return "gradients"
        if self._loss_fn is None:
            return None
        with replace(incident, loss_scale=SUNK_SCALE).rerun(self._model, self._loss_fn) as rerun:
            if not rerun.trial().passed:
                return "gradients"
        self._monitor.skips.proved_normal()
        return None

    def _follows(self, incident: Incident) -> bool:
        """Whether the step began from weights or buffers that an earlier failure had corrupted."""
        return self._has_failed and any(is_spoilt(tensor, tensor) for tensor in incident.state.values())

    def _tell(self, notice: Notice) -> None:
        finding = finding_of(case_of_notice(notice, Models([self._model]), self._precision), self._monitor.run.step)
        if finding.identity not in self._told:
            self._told.add(finding.identity)
            _warn(finding)

    def _save(self, incident: Incident, step: int, spoilt: str) -> Path | None:
        """No trouble here may end the user's run."""
        if (folder := free_folder(self._folder, step, self._max_incidents)) is None:
            if self._max_incidents:
                _warn(f"nanbench: a step failed, but {self._folder} has its {self._max_incidents} incidents.")
            return None
        what = "the gradients underflow" if spoilt == "stall" else f"a non-finite value reached the {spoilt}"
        heading, diagnosis = f"nanbench, step {step}: {what}.", None
        if self._loss_fn:
            with showing_progress(f"replaying step {step}"):
                diagnosis = incident.diagnose_safely(self._model, self._loss_fn, spoilt)
        try:
            incident.save(folder, {"step": step, "spoilt": spoilt, "rank": own_rank()}, diagnosis)
        except OSError as error:
            _warn(f"{heading} It could not be saved in {folder}: {error.strerror}.")
            return None
        _warn(f"{heading} The step is saved in {folder}.\n{diagnosis or ''}".strip())
        return folder
