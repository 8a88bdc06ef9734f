"""The engine behind `nanbench watch` and `Watch`. It only observes, and says of each backward pass how it ended."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import partial
from statistics import fmean

import torch
from torch import Tensor
from torch.utils._python_dispatch import _get_current_dispatch_mode, _pop_mode_temporarily
from torch.utils.weak import WeakIdKeyDictionary

from nanbench.detectors import DETECTORS
from nanbench.detectors.detector import Detector, Notice, Run, Step, weights_of
from nanbench.detectors.divergence import Divergence
from nanbench.detectors.growth import Growth
from nanbench.detectors.history import Curve, Update
from nanbench.diagnosis.snapshot import Snapshot
from nanbench.diagnosis.state import is_finite, is_newly_spoilt, values_of
from nanbench.monitor.observer import Observer
from nanbench.monitor.readings import Readings, norms
from nanbench.monitor.skips import Skips

_SHADOWED_AT, _SHADOWED_EVERY, _SAMPLED_EVERY = (2, 32, 256), 2048, 512
_LONGER_INPUT, _GROWN_WEIGHT = 1.5, 1.2  # since the last sample; either is a reason for another
_MOST_UNREAD, _VANISHED_SCALE = 16, 2**-64
_PRECISIONS = {torch.float16: "fp16", torch.bfloat16: "bf16"}


class Ending(Enum):
    HEALTHY = auto()
    SKIP = auto()  # a loss scaler's, and normal
    DOUBTFUL_SKIP = auto()
    LOSS = auto()
    GRADIENTS = auto()
    BUFFERS = auto()
    UNDERFLOW = auto()


@dataclass(eq=False)
class Pass:
    """One backward pass."""

    loss: Tensor  # unscaled
    scale: Tensor | float | None
    weights: list[Tensor]
    snapshots: Sequence[Snapshot]  # from before its forward pass
    loss_depends_on_scale: bool = False  # as a gradient penalty that is taken through the scaler does
    left: list[Tensor] = field(default_factory=list)  # the weights whose gradients were non-finite before it
    bad: list[Tensor] = field(default_factory=list)  # those whose gradients it made non-finite
    is_current: bool = True  # its gradients and the weights are still as it left them


class Monitor:
    def __init__(self, tell: Callable[[Notice], None]) -> None:
        self.run = Run(partial(self._tell, tell))
        self.detectors: list[Detector] = [kind(self.run) for kind in DETECTORS]
        self.growth = next(each for each in self.detectors if isinstance(each, Growth))
        self.divergence = next(each for each in self.detectors if isinstance(each, Divergence))
        self.readings, self.skips = Readings(), Skips()
        self.curves: dict[str, Curve] = defaultdict(Curve)
        self.may_sample, self.dtypes = True, set[torch.dtype]()
        self._observer: Observer | None = None
        self._is_forward = self._may_underflow = self._had_bad_gradients = False
        self._longest_input = self._input = self._last_sample = 0
        self._losses: list[float] = []
        self._norm = self._scale = self._weights_norm = math.nan
        self._norms_at_sample: dict[int, float] = {}
        self._masks = WeakIdKeyDictionary()  # buffers that were non-finite already

    @property
    def precision(self) -> str:
        return next((_PRECISIONS[dtype] for dtype in (torch.bfloat16, torch.float16) if dtype in self.dtypes), "fp32")

    def _tell(self, tell: Callable[[Notice], None], notice: Notice) -> None:
        self.run.told.add(notice.kind)
        tell(notice)

    def begin_forward(self, input_size: int) -> None:
        """At each call of a model that is being trained."""
        self._input = max(self._input, input_size)
        if input_size > _LONGER_INPUT * self._longest_input and not self._observer:
            self.run.ask_for_sample(0, shadowed=True)
        if not self._observer:
            self._open_sample()

    def observing(self, *, modules: bool = True) -> AbstractContextManager[None]:
        observer = self._observer
        is_wanted = observer and self.may_sample and (self._is_forward or observer.audits_backward)
        return observer.observing(modules=modules) if observer and is_wanted else nullcontext()

    def unobserved(self) -> AbstractContextManager[object]:
        """Around compiled code, which a dispatch mode would make run otherwise. From here on nothing is sampled."""
        self.may_sample = False
        return (
            _pop_mode_temporarily()
            if self._observer and _get_current_dispatch_mode() is self._observer
            else nullcontext()
        )

    def _open_sample(self) -> None:
        run = self.run
        if self.may_sample and run.step >= run.next_sample:
            run.is_shadowed = run.step >= run.next_shadow
            self._observer, self._is_forward = Observer(self.detectors, shadowed=run.is_shadowed), True

    def gradients_left(self, weights: list[Tensor]) -> list[Tensor]:
        """The weights whose gradients are still non-finite from the last pass."""
        candidates = weights if self._had_bad_gradients else []
        return [weight for weight in candidates if weight.grad is not None and not is_finite(weight.grad)]

    def before_backward(self, one: Pass) -> None:
        one.left = self.gradients_left(one.weights)
        for detector in self.detectors:
            detector.before_backward(one.weights, one.left)
        if self._observer and self._is_forward:
            self._close_sample(self._observer, one.loss)

    def _close_sample(self, observer: Observer, loss: Tensor) -> None:
        run, step, self._is_forward = self.run, self.run.step, False
        self.dtypes |= observer.dtypes
        if run.is_shadowed:
            run.next_shadow = next((at for at in _SHADOWED_AT if at > step), step + _SHADOWED_EVERY)
            self._longest_input = max(self._longest_input, self._input)
        run.next_sample, self._last_sample = min(run.next_shadow, step + _SAMPLED_EVERY), step
        observer.audits_backward = torch.float16 in observer.dtypes and (step == 1 or self._may_underflow)
        is_whole = self.may_sample and not observer.is_dropped and is_finite(loss)
        for detector in self.detectors:
            detector.sampled(loss if is_whole else None)
        self._norms_at_sample = {}

    def after_backward(self, one: Pass, then: Callable[[Ending], None]) -> None:
        """`then` is called once the numbers have arrived from the device."""
        left, observer, self._observer = set(map(id, one.left)), self._observer, None
        own = {id(each): grad for each in one.weights if (grad := each.grad) is not None and id(each) not in left}
        gradients = list(own.values())
        buffers = [pair for snapshot in one.snapshots for pair in snapshot.buffers() if pair[0] not in self._masks]
        has_underflowed = bool(observer and self._audit(observer, gradients))
        scale = one.scale if isinstance(one.scale, Tensor) else torch.tensor(one.scale or 1.0)

        def judge(loss: list[float], scale: list[float], sizes: list[float], state: list[float]) -> None:
            ending = self._ending(one, loss[0], scale[0], dict(zip(own, sizes, strict=True)))
            if ending is Ending.HEALTHY and has_underflowed:
                ending = Ending.UNDERFLOW
            if (
                not math.isfinite(sum(state))
                and self._has_corrupted(buffers)
                and ending in (Ending.HEALTHY, Ending.SKIP)
            ):
                ending = Ending.BUFFERS
            then(ending)

        state = norms([now for now, _ in buffers])
        self.readings.send(judge, one.loss.reshape(1), scale.reshape(1), norms(gradients), state)

    def _audit(self, observer: Observer, gradients: list[Tensor]) -> bool:
        """Whether most gradients are zero, and an operation of this very pass was seen to flush them."""
        if torch.float16 not in observer.dtypes or not (dense := [values_of(each) for each in gradients]):
            return False
        nonzero = sum(torch.stack([each.count_nonzero().cpu() for each in dense]).tolist())
        was_expected, self._may_underflow = self._may_underflow, 2 * nonzero < sum(each.numel() for each in dense)
        if self._may_underflow and not (was_expected or observer.audits_backward):
            self.run.ask_for_sample()
        return self._may_underflow and observer.has_flushed

    def _has_corrupted(self, buffers: list[tuple[Tensor, Tensor]]) -> bool:
        bad = [(now, before) for now, before in buffers if not is_finite(now)]
        self._masks.update((now, True) for now, before in bad if not is_newly_spoilt(now, before))
        return any(now not in self._masks for now, _ in bad)

    def _ending(self, one: Pass, loss: float, scale: float, sizes: dict[int, float]) -> Ending:
        total = math.hypot(*sizes.values())
        if not math.isfinite(total):
            one.bad = [weight for weight in one.weights if not math.isfinite(sizes.get(id(weight), 0))]
            # Only its norm may have overflowed.
            one.bad = [each for each in one.bad if not one.is_current or each.grad is None or not is_finite(each.grad)]
        self._had_bad_gradients = bool(one.bad or one.left)
        self._norm, self._scale = total / scale if scale else math.nan, math.nan if one.scale is None else scale
        self._losses.append(loss)
        if not (math.isfinite(loss) or one.loss_depends_on_scale):
            return Ending.LOSS
        if scale < _VANISHED_SCALE:  # the fault that sank it has been told, and all is skipped since
            return Ending.SKIP
        if not one.bad:
            self.skips.passed(scale)
            return Ending.HEALTHY
        if one.scale is None:
            return Ending.GRADIENTS
        is_in_doubt = self.skips.is_in_doubt(scale, list(sizes.values()), loss, self.run.history.level)
        return Ending.DOUBTFUL_SKIP if is_in_doubt else Ending.SKIP

    def after_step(self, step: Step, then: Callable[[list[Tensor]], None]) -> None:
        """`then` gets the weights that are not finite."""
        self.run.history.step_location = step.location
        for detector in self.detectors:
            detector.stepped(step)
        self.measure_weights(weights_of(step.optimizer), then)

    def measure_weights(self, weights: list[Tensor], then: Callable[[list[Tensor]], None]) -> None:
        def judge(sizes: list[float]) -> None:
            self._weights_norm = math.hypot(*sizes)
            if not math.isfinite(self._weights_norm):
                then(
                    [
                        weight
                        for weight, size in zip(weights, sizes, strict=True)
                        if not (size < math.inf or is_finite(weight))
                    ]
                )
            elif self.run.step - self._last_sample >= max(8, self.run.step // 4) or not self._norms_at_sample:
                self._look_for_growth(
                    {
                        id(each): size
                        for each, size in zip(weights, sizes, strict=True)
                        if each.dim() > 1 or len(weights) == 1
                    }
                )
            if math.isfinite(self._weights_norm):
                then([])

        self.readings.send(judge, norms(weights))

    def _look_for_growth(self, sizes: dict[int, float]) -> None:
        """Values cannot climb far while the weights stand still, and those are measured anyway."""
        has_grown = any(
            size > _GROWN_WEIGHT * self._norms_at_sample.setdefault(key, size) > 0 for key, size in sizes.items()
        )
        if has_grown:
            self.run.ask_for_sample(0)

    def end_update(self, next_step: int, rate: float | Tensor, *, is_recorded: bool = True) -> None:
        step, size, self._input = self.run.step, self._input, 0

        def record(rates: list[float]) -> None:
            losses, self._losses = self._losses, []
            if is_recorded and losses:
                self._record(
                    Update(
                        step,
                        fmean(losses) if all(map(math.isfinite, losses)) else math.nan,
                        self._norm,
                        rates[0],
                        size,
                        self._weights_norm,
                    )
                )

        if isinstance(rate, Tensor):
            self.readings.send(record, rate.reshape(1))
        else:
            self.readings.send(partial(record, [rate]))
        self.readings.read(leaving=_MOST_UNREAD)
        self.run.step = next_step
        if not self._observer:
            self._open_sample()

    def _record(self, update: Update) -> None:
        for name, value in (("loss", update.loss), ("gradient norm", update.norm), ("loss scale", self._scale)):
            self.curves[name].add(update.step, value)
        if math.isfinite(update.loss):
            self.run.history.add(update)
            for detector in self.detectors:
                detector.updated()
