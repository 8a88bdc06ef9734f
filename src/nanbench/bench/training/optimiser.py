"""Adam, told on the device whether to step, and the loss scale between an update's phases."""

from typing import Any

import torch
from torch import Tensor

from nanbench.bench.config.schema import Optimiser
from nanbench.errors import InputError
from nanbench.precision.scaling import LossScaler


def make_optimiser(weights: list[Tensor], settings: Optimiser, rounding: str, seed: int) -> torch.optim.Optimizer:
    """Returns torch's fused Adam, or a library's for a rounding that torch lacks."""
    try:
        if rounding == "kahan":
            from nanbench.bench.training.kahan import KahanAdam

            return KahanAdam(weights, settings)
        if rounding == "stochastic":
            from nanbench.bench.training.stochastic_rounding import StochasticAdam

            return StochasticAdam(weights, settings, seed)
    except ModuleNotFoundError as error:
        advice = "Install nanbench with its extra [rounding]."
        raise InputError(f'The rounding "{rounding}" needs the package {error.name}. {advice}') from None
    kind = torch.optim.AdamW if settings.kind == "adamw" else torch.optim.Adam
    return kind(weights, settings.learning_rate, settings.betas, settings.epsilon, settings.weight_decay, fused=True)


def load_state(optimiser: torch.optim.Optimizer, saved: dict[str, Any]) -> None:
    """The settings are the run's, so a checkpoint need hold only the moments."""
    optimiser.load_state_dict(optimiser.state_dict() | {"state": saved["state"]})


def step_unless(optimiser: Any, skipped: Tensor, rate: float) -> None:
    """`found_inf` is how torch's own scaler skips a fused step without waiting for the device."""
    optimiser.param_groups[0]["lr"] = rate
    optimiser.found_inf = skipped.float()
    optimiser.step()


class ScaleOnDevice:
    """This carries a `LossScaler` through one update's phases, whose outcomes the host has not yet read."""

    def __init__(self, scaler: LossScaler, device: torch.device) -> None:
        self._scaler = scaler
        self._level = torch.full((), scaler.level, dtype=torch.float64, device=device)
        self._clean = torch.full((), scaler.clean_updates, device=device)

    @property
    def scale(self) -> Tensor:
        if self._scaler.applied:
            return self._level
        return torch.ones_like(self._level)

    @property
    def at_floor(self) -> Tensor:
        return self._level <= self._scaler.floor

    def update(self, finite: Tensor) -> None:
        self._clean = (self._clean + 1) * finite
        grown = self._level * 2 if self._scaler.applied else (self._level * 2).clamp(max=self._scaler.initial)
        kept = torch.where(self._clean % self._scaler.window == 0, grown, self._level)
        self._level = torch.where(finite, kept, self._level / 2)
