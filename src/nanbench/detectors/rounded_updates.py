"""Weights or averages in half precision whose changes are too small to move them."""

import weakref
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from nanbench.detectors.detector import Detector, Run
from nanbench.detectors.failure import FiniteFailure
from nanbench.detectors.observations import Stepped
from nanbench.diagnosis.mechanisms import dtype_name
from nanbench.findings.finding import Stage
from nanbench.torch_compat.dtypes import HALF_DTYPES
from nanbench.tracing.operations import Operation, Place
from nanbench.tracing.state import values_of

_SAMPLED, _FEWEST, _STUCK = 1024, 8, 0.9  # elements of each tensor, and the share of them that never moved
_STUCK_AVERAGE = 0.5  # its smallest values still move
_FIRST_CHECK = 16


@dataclass(frozen=True)
class RoundedAway(FiniteFailure):
    """Most of a weight's values have not moved, although their steps added up to enough."""

    kind = "lost_update"
    stage: ClassVar[Stage] = "optimizer"
    fails_in_fp32 = False
    dtype: torch.dtype
    share: float
    updates: int

    def explanation(self) -> str:
        return (
            f"{self.share:.0%} of these values have not moved in {self.updates} updates. Each change is smaller than "
            f"the gap between two {dtype_name(self.dtype)} numbers there, so it is lost in rounding."
        )

    def advice(self) -> str:
        return (
            "Keep the weights in fp32 and use autocast, or step fp32 master weights. If those do not fit, use an "
            "optimizer with Kahan summation or stochastic rounding."
        )


@dataclass(frozen=True)
class AverageRoundedAway(RoundedAway):
    """The same has happened to an average that the script keeps."""

    stage = "state"

    def advice(self) -> str:
        return "Keep what this line writes to in fp32, as with average.float()."


def _sample(tensor: Tensor) -> Tensor:
    flat = values_of(tensor.detach()).flatten()
    return flat[:: len(flat) // _SAMPLED + 1].clone()


def _stuck_share(start: Tensor, now: Tensor, asked: Tensor) -> float:
    """Returns the share that never moved, of those that fp32 would have moved by a step of their own dtype."""
    due = asked > start.float().abs().clamp(min=torch.finfo(start.dtype).tiny) * torch.finfo(start.dtype).eps
    count, stuck = torch.stack([due.sum(), (due & (now == start)).sum()]).tolist()
    if count >= max(_FEWEST, len(start) / 4):
        return stuck / count
    return 0


@dataclass
class _Average:
    """This is a sample of a tensor that the script updates in place."""

    place: Place
    step: int
    start: Tensor
    asked: Tensor  # of one update
    now: Tensor | None = None  # in the sample in hand


class RoundedUpdates(Detector):
    """This keeps a sample of each half weight and average, and checks from time to time that it has moved."""

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._starts = WeakIdKeyDictionary()
        self._rates = WeakIdKeyDictionary()
        self._averages: weakref.WeakKeyDictionary[object, _Average] = weakref.WeakKeyDictionary()
        self._is_told = False

    def stepped(self, step: Stepped) -> None:
        if step.number == 1:
            weights = (weight for group in step.optimizer.param_groups for weight in group["params"])
            self._starts.update((weight, _sample(weight)) for weight in weights if weight.dtype in HALF_DTYPES)
        if self._is_told or not self._starts:
            return
        groups = step.optimizer.param_groups
        before = self._rates.get(step.optimizer, [])
        sums = [total + group.get("lr", 0) for total, group in zip([*before, *[0] * len(groups)], groups, strict=False)]
        self._rates[step.optimizer] = sums
        if step.number >= _FIRST_CHECK and step.number & (step.number - 1) == 0:
            for group, total in zip(groups, sums, strict=True):
                for weight in (each for each in group["params"] if each in self._starts and each.grad is not None):
                    self._check_weight(step, weight, float(total))

    def _check_weight(self, step: Stepped, weight: Tensor, summed_rate: float) -> None:
        if self._is_told or weight.grad is None or weight.grad.is_sparse:
            return
        gradient = _sample(weight.grad).float().abs()
        # Adam and its like move each weight by about the rate, whatever the gradient's size.
        asked = summed_rate * (gradient if isinstance(step.optimizer, torch.optim.SGD) else gradient.sign() / 2)
        share = _stuck_share(self._starts[weight], _sample(weight), asked)
        if share > _STUCK:
            self._tell(
                RoundedAway(
                    Place(step.location, f"{type(step.optimizer).__name__}.step", weight=weight),
                    weight.dtype,
                    share,
                    step.number,
                )
            )

    def observe(self, operation: Operation) -> None:
        """An average, or a step by hand, is written in place outside any module."""
        if operation.module is not None or not operation.call.written:
            return
        for place, output in enumerate(operation.call.outputs(operation.result)):
            if output.dtype in HALF_DTYPES and place in operation.twins and output.numel() >= _FEWEST:
                storage = output.untyped_storage()
                now = _sample(output)
                asked = (_sample(operation.twins[place]) - now).abs()
                known = self._averages.get(storage)
                if known is None or known.step == self.run.step or known.start.shape != now.shape:
                    self._averages[storage] = _Average(operation.place, self.run.step, now, asked)
                else:
                    known.place = operation.place
                    known.now = now
                    known.asked = asked

    def sampled(self, loss: Tensor | None) -> None:
        for average in list(self._averages.values()):
            updates = self.run.step - average.step
            now = average.now
            average.now = None
            if now is not None and updates >= _FIRST_CHECK and not self._is_told:
                share = _stuck_share(average.start, now, average.asked * updates)
                if share > _STUCK_AVERAGE:
                    self._tell(AverageRoundedAway(average.place, now.dtype, share, updates))
                average.start = now
                average.step = self.run.step

    def _tell(self, notice: RoundedAway) -> None:
        self._is_told = True
        self.run.tell(notice)
