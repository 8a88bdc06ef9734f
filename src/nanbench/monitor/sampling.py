"""Which updates are sampled, and showing their operations to the detectors."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor

from nanbench.detectors.detector import Detector, Run
from nanbench.torch_compat import private
from nanbench.tracing.observer import Observer
from nanbench.tracing.operations import Operation
from nanbench.tracing.state import is_finite

_SHADOWED_AT = (2, 32, 256)
_SHADOWED_EVERY = 2048
_SAMPLED_EVERY = 512
# Since the last sample. Either is a reason for another.
_LONGER_INPUT = 1.5
_GROWN_WEIGHT = 1.2


class Sampler:
    """A sample opens when the update before it ends, so that it sees an average of the weights being written."""

    def __init__(self, run: Run, detectors: Sequence[Detector], *, may_sample: bool) -> None:
        self.may_sample = may_sample
        self.dtypes: set[torch.dtype] = set()
        self._run = run
        self._detectors = detectors
        self._observer: Observer | None = None
        self._is_forward = False
        self._is_observing = False
        self._longest_input = 0
        self._last_sample = 0
        self._norms_at_sample: dict[int, float] = {}

    @property
    def precision(self) -> str:
        if torch.bfloat16 in self.dtypes:
            return "bf16"
        return "fp16" if torch.float16 in self.dtypes else "fp32"

    def before_forward(self, input_size: int) -> None:
        if input_size > _LONGER_INPUT * self._longest_input and not self._observer:
            self._run.ask_for_sample(0, shadowed=True)
        self.open_if_due()

    def open_if_due(self) -> None:
        run = self._run
        if self.may_sample and run.step >= run.next_sample and not self._observer:
            run.is_shadowed = run.step >= run.next_shadow
            self._observer = Observer(self._show, shadowed=run.is_shadowed)
            self._is_forward = self._is_observing = True
            if any(detector.follows_backward for detector in self._detectors):
                self._observer.follow_backward(self._show_backward)

    def _show(self, operation: Operation) -> None:
        for detector in self._detectors:
            detector.observe(operation)

    def _show_backward(self, operation: Operation) -> None:
        for detector in self._detectors:
            detector.observe_backward(operation)

    def observing(self, *, modules: bool) -> AbstractContextManager[None]:
        if self._observer and self._is_observing and self.may_sample:
            return self._observer.observing(modules=modules)
        return nullcontext()

    def unobserved(self) -> AbstractContextManager[object]:
        """A dispatch mode would make compiled code run otherwise. From here on nothing is sampled."""
        self.may_sample = False
        is_on = self._observer and private.current_dispatch_mode() is self._observer
        if is_on:
            return private.without_top_dispatch_mode()
        return nullcontext()

    def before_backward(self, loss: Tensor, input_size: int) -> None:
        run = self._run
        observer = self._observer
        if not (observer and self._is_forward):
            return
        self._is_forward = False
        self._is_observing = torch.float16 in observer.dtypes and any(each.follows_backward for each in self._detectors)
        self.dtypes |= observer.dtypes
        if run.is_shadowed:
            run.next_shadow = next((at for at in _SHADOWED_AT if at > run.step), run.step + _SHADOWED_EVERY)
            self._longest_input = max(self._longest_input, input_size)
        run.next_sample = min(run.next_shadow, run.step + _SAMPLED_EVERY)
        self._last_sample = run.step
        self._norms_at_sample = {}
        is_whole = self.may_sample and not observer.is_dropped and is_finite(loss)
        for detector in self._detectors:
            detector.sampled(loss if is_whole else None)

    def after_backward(self) -> None:
        self._observer = None

    def weights_measured(self, weights: list[Tensor], norms: list[float]) -> None:
        """Values cannot climb far while the weights stand still, and those are measured anyway."""
        step = self._run.step
        if self._norms_at_sample and step - self._last_sample < max(8, step // 4):
            return
        for weight, norm in zip(weights, norms, strict=True):
            is_matrix = weight.dim() > 1 or len(weights) == 1
            if is_matrix and norm > _GROWN_WEIGHT * self._norms_at_sample.setdefault(id(weight), norm) > 0:
                self._run.ask_for_sample(0)
