"""How many of a run's weights moved, and what memory each took."""

from torch import Tensor

from nanbench.bench.records import WeightUse
from nanbench.bench.training.update import Updater


class WeightCensus:
    """It is made before the first update, and keeps a copy of the trained weights on the host."""

    def __init__(self, updater: Updater) -> None:
        self._updater = updater
        self._first = {
            weight: weight.detach().to("cpu", copy=True)
            for weight in updater.model.parameters()
            if weight.requires_grad
        }

    def take(self) -> WeightUse | None:
        """Counts over the weights that the optimizer has stepped. Returns None if it has stepped none."""
        updater = self._updater
        count = unchanged = held_bytes = 0
        for weight, master in zip(updater.model.parameters(), updater.master.weights, strict=True):
            state = updater.optimiser.state.get(master)
            if not state:
                continue
            count += weight.numel()
            unchanged += int((weight.cpu() == self._first[weight]).sum())
            held_bytes += _held_bytes(weight, master, state)
        if not count:
            return None
        return WeightUse(unchanged_share=unchanged / count, bytes_each=held_bytes / count)


def _held_bytes(weight: Tensor, master: Tensor, state: dict[str, Tensor]) -> int:
    """Adds up the weight, any fp32 copy, the gradient of each, and the optimizer's state."""
    with_gradients = 2 * sum(each.nbytes for each in {weight, master})
    return with_gradients + sum(value.nbytes for name, value in state.items() if name != "step")
