"""Numbers on their way from the device. The watch waits for them once after each backward pass."""

from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn

from nanbench.torch_compat import private
from nanbench.torch_compat.dtypes import HALF_DTYPES
from nanbench.tracing.state import values_of

_kind = attrgetter("__class__", "layout", "device", "dtype")


def _foreach_norm(tensors: Sequence[Tensor], dtype: torch.dtype) -> Sequence[Tensor]:
    return private.foreach_norm(list(tensors), 2, torch.float32 if dtype in HALF_DTYPES else None)


def _has_norm(dtype: torch.dtype) -> bool:
    return (dtype.is_floating_point or dtype.is_complex) and dtype.itemsize > 1


@torch.no_grad()
def norms(tensors: Sequence[Tensor]) -> Tensor:
    """Returns the norm of each, in one vector. That of an integer tensor, such as a quantised weight, is 0."""
    kinds = set(map(_kind, tensors))
    if len(kinds) == 1:  # as nearly always, and this runs three times in each update
        kind, layout, _, dtype = kinds.pop()
        if kind in (Tensor, nn.Parameter) and layout == torch.strided and _has_norm(dtype):
            return torch.stack(list(_foreach_norm(tensors, dtype)))
    groups: dict[tuple[torch.device, torch.dtype], dict[int, Tensor]] = defaultdict(dict)
    for place, tensor in enumerate(map(values_of, tensors)):
        groups[tensor.device, tensor.dtype][place] = tensor
    found: dict[int, Tensor] = {}
    first = next((device for device, _ in groups if device.type != "cpu"), torch.device("cpu"))
    for (device, dtype), group in groups.items():
        if _has_norm(dtype):
            own = _foreach_norm(list(group.values()), dtype)
            found |= zip(
                group, (each if device == first else each.to(first, non_blocking=True) for each in own), strict=True
            )
    zero = torch.zeros((), device=first)
    if tensors:
        return torch.stack([found.get(place, zero) for place in range(len(tensors))])
    return torch.zeros(0)


def send_to_host(tensor: Tensor) -> tuple[Tensor, Any]:
    """Returns the copy, with the event of its arrival, or None if it is there."""
    if not tensor.is_cuda:
        return (tensor.clone() if tensor.is_cpu else tensor.cpu()), None
    copy = tensor.to("cpu", non_blocking=True)
    event = torch.cuda.Event()
    event.record(torch.cuda.current_stream(tensor.device))
    return copy, event


class Readings:
    """Each is handed to its reader in the order in which they were sent."""

    def __init__(self) -> None:
        self._waiting: deque[tuple[list[tuple[Tensor, Any]], Callable[..., None]]] = deque()
        self._is_reading = False

    def send(self, reader: Callable[..., None], *tensors: Tensor) -> None:
        self._waiting.append(([send_to_host(tensor.detach()) for tensor in tensors], reader))

    def wait_for(self, *tensors: Tensor) -> list[Any]:
        """Gives their values, after all that was sent before them has been read."""
        copies = [send_to_host(tensor.detach()) for tensor in tensors]
        for _, event in copies[::-1]:
            if event is not None and not event.query():
                event.synchronize()
        self.read()
        return [copy.tolist() for copy, _ in copies]

    def read(self, *, leaving: float = float("inf")) -> None:
        """Reads all that have arrived. It waits only while more than `leaving` are left."""
        if self._is_reading:
            return
        self._is_reading = True
        try:
            while self._waiting:
                events = [event for _, event in self._waiting[0][0] if event is not None and not event.query()]
                if events and len(self._waiting) <= leaving:
                    return
                for event in events:
                    event.synchronize()
                copies, reader = self._waiting.popleft()
                reader(*(copy.tolist() for copy, _ in copies))
        finally:
            self._is_reading = False
