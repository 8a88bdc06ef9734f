"""`nanbench.Watch`: three lines in a user's own loop, which keep the failing step and warn before it."""

import os
import warnings
from contextlib import ExitStack
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from nanbench.diagnosis.batches import copied
from nanbench.diagnosis.experiments import LOWEST_SCALE
from nanbench.diagnosis.findings import INCIDENT_FILE, Diagnosis
from nanbench.diagnosis.ranges import ModuleRange, RangeMeter
from nanbench.diagnosis.reruns import LossFunction
from nanbench.diagnosis.state import is_finite, is_spoilt, nonfinite_among, random_state, sum_is_finite
from nanbench.precision import emulation
from nanbench.precision.policy import dtype_of
from nanbench.precision.scaling import SUNK_SCALE
from nanbench.precision.wrappers import is_distributed, unwrapped
from nanbench.watching.incidents import Incident
from nanbench.watching.trend import Trend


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
        self._folder, self._max_incidents, self._stop, self._sample_every = (
            Path(folder),
            max_incidents,
            stop,
            sample_every,
        )
        self._distributed = is_distributed()
        self._group = getattr(model, "process_group", None)
        self._modules, self._weights = list(self._model.named_modules()), list(self._model.parameters())
        self._step, self._trend, self._sampling = 0, Trend(), ExitStack()
        self._has_failed, self._emulated_blocks, self._bad_before = False, 0, list[Tensor]()
        self._meter: RangeMeter | None = None
        self._kept: tuple[Any, dict[str, Tensor], dict[str, Any]] | None = None

    def before(self, batch: Any) -> None:
        self._sampling.close()  # in case the last step never reached `after`
        self._step += 1
        self._emulated_blocks = emulation.blocks_entered()
        self._bad_before = nonfinite_among(self._gradients()) if self._has_failed else []
        self._kept = copied(batch), {name: buffer.clone() for name, buffer in self._buffers().items()}, random_state()
        self._meter = None
        if self._sample_every and self._step % self._sample_every == 0:
            self._meter = RangeMeter(self._dtype)
            self._sampling.enter_context(self._meter.measuring(self._model))

    def after(self, loss: Tensor) -> Path | None:
        """Returns the incident's folder, if this step failed and was saved."""
        self._sampling.close()
        if self._kept is None:
            raise RuntimeError("Call watch.before(batch) ahead of each forward pass.")
        (batch, buffers, randomness), self._kept = self._kept, None
        scale = float(self._scaler.get_scale()) if self._scaler else 1.0
        spoilt, saved = self._spoilt(loss.detach(), buffers, scale), None
        incident = None
        if spoilt:
            incident = Incident.of(
                self._model, batch, buffers, randomness, self._precision, scale, self._had_stock_autocast()
            )
            spoilt = None if spoilt == "gradients" and self._is_normal_skip(incident) else spoilt
        # The ranks agree before any of them writes or raises. Without `stop` they never speak, so none can wait.
        anywhere = self._on_any_rank(spoilt is not None, loss.device) if self._stop else False
        if incident and spoilt and not self._follows(loss, buffers) and (saved := self._free_folder()):
            saved = self._save(incident, saved, spoilt)
        elif self._meter and not spoilt:
            self.headroom = self._meter.ranges()
            if message := self._trend.warning(self._step, self.headroom):
                warnings.warn(f"nanbench, step {self._step}: {message}", RuntimeWarning, stacklevel=2)
        self._has_failed |= spoilt is not None
        if anywhere:
            what = f"a non-finite value reached the {spoilt}" if spoilt else "another rank failed"
            raise FloatingPointError(f"Step {self._step}: {what}. See {saved or self._folder}.")
        return saved

    def _buffers(self) -> dict[str, Tensor]:
        """Looked up afresh, as a module may replace one, but without walking the whole model."""
        seen: dict[int, tuple[str, Tensor]] = {}
        for prefix, module in self._modules:
            for name, buffer in module._buffers.items():
                if buffer is not None:
                    seen.setdefault(id(buffer), (f"{prefix}.{name}" if prefix else name, buffer))
        return dict(seen.values())

    def _had_stock_autocast(self) -> bool:
        """On a CPU, torch's own autocast rounds in other places than `nanbench.autocast`."""
        on_cpu = all(weight.is_cpu for weight in self._weights)
        return on_cpu and self._dtype != torch.float32 and self._emulated_blocks == emulation.blocks_entered()

    def _scaler_guards(self, scale: float) -> bool:
        return bool(self._scaler) and getattr(self._scaler, "is_enabled", lambda: True)() and scale > LOWEST_SCALE

    def _is_normal_skip(self, incident: Incident) -> bool:
        if not (self._loss_fn and self._scaler_guards(incident.loss_scale)) or incident.loss_scale <= SUNK_SCALE:
            return False
        with replace(incident, loss_scale=SUNK_SCALE).rerun(self._model, self._loss_fn) as rerun:
            return rerun.holds() is not False

    def _follows(self, loss: Tensor, buffers: dict[str, Tensor]) -> bool:
        """Whether the step began from what an earlier failure had spoilt: weights, buffers or summed gradients."""
        is_spoilt_already = nonfinite_among(list(self._weights)) or any(
            is_spoilt(buffer, buffer) for buffer in buffers.values()
        )
        is_summed_onto_bad = is_finite(loss) and not set(map(id, self._bad_before)).isdisjoint(
            map(id, self._gradients())
        )
        return self._has_failed and bool(is_spoilt_already or is_summed_onto_bad)

    def _spoilt(self, loss: Tensor, before: dict[str, Tensor], scale: float) -> str | None:
        # Without `loss_fn`, a fault cannot be told from a scaler's normal skip until the scale has sunk.
        is_left_to_scaler = self._scaler_guards(scale) and not self._loss_fn
        gradients = [] if is_left_to_scaler else self._gradients()
        buffers = {name: buffer for name, buffer in self._buffers().items() if buffer.is_floating_point()}
        if sum_is_finite([loss, *gradients, *buffers.values()]):
            return None
        if not is_finite(loss):
            return "loss"
        if any(is_spoilt(buffer, before.get(name)) for name, buffer in buffers.items()):
            return "buffers"
        return None if all(map(is_finite, gradients)) else "gradients"

    def _gradients(self) -> list[Tensor]:
        return [weight.grad for weight in self._weights if weight.grad is not None]

    def _on_any_rank(self, failed: bool, device: torch.device) -> bool:
        flag = torch.tensor(float(failed), device=device)
        if self._distributed:
            dist.all_reduce(flag, dist.ReduceOp.MAX, self._group)
        return bool(flag)

    def _free_folder(self) -> Path | None:
        """The first incidents are kept, since later ones mostly follow from them. Earlier runs' count too."""
        prefix = f"rank{dist.get_rank()}-step" if self._distributed else "step"
        if len(list(self._folder.glob(f"{prefix}*/{INCIDENT_FILE}"))) >= self._max_incidents:
            if self._max_incidents:
                warnings.warn(
                    f"nanbench: a step failed, but {self._folder} has its {self._max_incidents} incidents.",
                    RuntimeWarning,
                    stacklevel=3,
                )
            return None
        folders = (self._folder / f"{prefix}{self._step}{f'-{again}' if again else ''}" for again in count())
        return next(folder for folder in folders if not (folder / INCIDENT_FILE).exists())

    def _save(self, incident: Incident, folder: Path, spoilt: str) -> Path | None:
        """No trouble here may end the user's run."""
        facts = {"step": self._step, "spoilt": spoilt, "rank": dist.get_rank() if self._distributed else None}
        heading = f"nanbench, step {self._step}: a non-finite value reached the {spoilt}."
        diagnosis: Diagnosis | None = None
        if self._loss_fn:
            try:
                diagnosis = incident.diagnose(self._model, self._loss_fn, spoilt)
            except Exception as error:
                heading += f" Running loss_fn again failed: {type(error).__name__}: {error}."
        try:
            incident.save(folder, facts, diagnosis)
        except OSError as error:
            warnings.warn(
                f"{heading} It could not be saved in {folder}: {error.strerror}.", RuntimeWarning, stacklevel=3
            )
            return None
        warnings.warn(
            f"{heading} The step is saved in {folder}.\n{diagnosis or ''}".strip(), RuntimeWarning, stacklevel=3
        )
        return folder
