"""`nanbench.Watch`: three lines in a user's own loop, which keep the failing step and warn before it."""

import os
import warnings
from contextlib import ExitStack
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
from nanbench.diagnosis.state import is_finite, is_spoilt, random_state
from nanbench.precision.policy import dtype_of
from nanbench.precision.wrappers import unwrapped
from nanbench.watching.incidents import Incident
from nanbench.watching.trend import Trend


def _sum_is_finite(tensors: list[Tensor]) -> bool:
    """False may also be a mere overflow of the sum, which the caller then rules out."""
    if len({tensor.device for tensor in tensors}) > 1:
        return False
    totals = [tensor.sum() for tensor in tensors] if tensors[0].is_cpu else torch._foreach_norm(tensors)
    return bool(torch.stack(totals).sum().isfinite())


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
        self._distributed = dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1
        self._group = getattr(model, "process_group", None)
        self._modules, self._weights = list(self._model.named_modules()), list(self._model.parameters())
        self._step, self._trend, self._sampling = 0, Trend(), ExitStack()
        self._meter: RangeMeter | None = None
        self._kept: tuple[Any, dict[str, Tensor], dict[str, Any]] | None = None

    def before(self, batch: Any) -> None:
        self._sampling.close()  # in case the last step never reached `after`
        self._step += 1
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
        # The ranks agree before any of them writes or raises. Without `stop` they never speak, so none can wait.
        anywhere = self._on_any_rank(spoilt is not None, loss.device) if self._stop else False
        if spoilt and (saved := self._free_folder()):
            incident = Incident.of(self._model, batch, buffers, randomness, self._precision, scale)
            saved = self._save(incident, saved, spoilt)
        elif self._meter and not spoilt:
            self.headroom = self._meter.ranges()
            if message := self._trend.warning(self._step, self.headroom):
                warnings.warn(f"nanbench, step {self._step}: {message}", RuntimeWarning, stacklevel=2)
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

    def _spoilt(self, loss: Tensor, before: dict[str, Tensor], scale: float) -> str | None:
        scaler_will_skip = self._scaler and getattr(self._scaler, "is_enabled", lambda: True)() and scale > LOWEST_SCALE
        gradients = [] if scaler_will_skip else [weight.grad for weight in self._weights if weight.grad is not None]
        buffers = {name: buffer for name, buffer in self._buffers().items() if buffer.is_floating_point()}
        # One fused sum and one wait on the device while all is well.
        dense = [tensor for tensor in (loss, *gradients, *buffers.values()) if not tensor.is_sparse]
        if _sum_is_finite(dense) and not any(tensor.is_sparse for tensor in gradients):
            return None
        if not is_finite(loss):
            return "loss"
        if any(is_spoilt(buffer, before.get(name)) for name, buffer in buffers.items()):
            return "buffers"
        return None if all(map(is_finite, gradients)) else "gradients"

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
        # A rerun on one rank would hang in any collective inside the model, such as SyncBatchNorm's.
        if self._loss_fn and not self._distributed:
            try:
                diagnosis = incident.diagnose(self._model, self._loss_fn)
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
