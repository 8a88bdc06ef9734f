"""Taking the numbers of a backward pass, and of a model's output in evaluation."""

import math
from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from nanbench.capture import events
from nanbench.capture.backward import BackwardPass
from nanbench.detectors.observations import MeasuredPass
from nanbench.monitor.readings import Readings, norms
from nanbench.tracing.calls import real_view
from nanbench.tracing.state import is_finite, is_newly_spoilt
from nanbench.tracing.weak import WeakIdSet, WeakList


class PassMeter:
    """It waits for the device. So a failure is known while the gradients and the weights are as the pass left them."""

    def __init__(self, readings: Readings) -> None:
        self._readings = readings
        self._spoilt: WeakList[Tensor] = WeakList()  # the weights whose gradients were last seen to be non-finite
        self._masks: WeakIdSet[Tensor] = WeakIdSet()  # buffers that were non-finite already

    def gradients_left(self, weights: Iterable[Tensor] = ()) -> list[Tensor]:
        """Gives the weights whose gradients are non-finite from an earlier pass. While some are, all may turn so."""
        left = _with_bad_gradients(list(self._spoilt))
        if left:
            left = _with_bad_gradients(list({id(weight): weight for weight in (*left, *weights)}.values()))
        self._spoilt = WeakList(left)
        return left

    def measure(self, backward: BackwardPass) -> MeasuredPass:
        left = set(map(id, self._spoilt))
        weights = [weight for weight in backward.weights if weight.grad is not None and id(weight) not in left]
        gradients = [gradient for weight in weights if (gradient := weight.grad) is not None]
        snapshots = filter(None, (call.snapshot for call in backward.calls))
        buffers = [pair for snapshot in snapshots for pair in snapshot.buffers() if pair[0] not in self._masks]
        scale = backward.scale if isinstance(backward.scale, Tensor) else torch.tensor(backward.scale or 1.0)
        (loss,), (factor,), sizes, state = self._readings.wait_for(
            backward.loss.reshape(1), scale.reshape(1), norms(gradients), norms([now for now, _ in buffers])
        )
        bad = []
        if not math.isfinite(sum(sizes)):  # though only a norm may have overflowed
            bad = _with_bad_gradients([each for each, size in zip(weights, sizes, strict=True) if not size < math.inf])
            self._spoilt = WeakList([*self._spoilt, *bad])
        has_spoilt_buffers = not math.isfinite(sum(state)) and self._has_spoilt(buffers)
        own_scale = None if backward.scale is None else factor
        return MeasuredPass(backward, loss, own_scale, sizes, gradients, bad, has_spoilt_buffers)

    def _has_spoilt(self, buffers: list[tuple[Tensor, Tensor]]) -> bool:
        bad = [(now, before) for now, before in buffers if not is_finite(now)]
        self._masks.update(now for now, before in bad if not is_newly_spoilt(now, before))
        return any(now not in self._masks for now, _ in bad)


def _with_bad_gradients(weights: list[Tensor]) -> list[Tensor]:
    return [weight for weight in weights if weight.grad is not None and not is_finite(weight.grad)]


def measure_output(
    readings: Readings, event: events.Evaluated, step: int, then: Callable[[events.SpoiltOutput], object]
) -> None:
    """Calls `then` once the numbers have arrived, if the output holds a NaN or an infinity that is no mask's."""
    output = event.output
    values = torch.atleast_1d(real_view(event.value.detach()))
    has_whole_row = values.isnan().reshape(len(values), -1).all(1).any()

    def judge(largest: float, is_whole_row: bool) -> None:
        if not largest < math.inf and not output.node.expired:
            then(events.SpoiltOutput(output, is_whole_row, step))

    readings.send(judge, values.amax(), has_whole_row)
