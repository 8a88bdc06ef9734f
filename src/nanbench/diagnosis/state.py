"""A model's state and the random state: keeping them, and putting them back."""

import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn


def random_state() -> dict[str, Any]:
    """Of torch, Python and NumPy, in plain types. Hugging Face's wav2vec 2.0 draws its masks from NumPy."""
    state = {"torch": torch.get_rng_state(), "python": random.getstate()}
    if torch.cuda.is_initialized():
        state["cudas"] = torch.cuda.get_rng_state_all()  # a model may lie on several, or not on the current one
    if numpy := sys.modules.get("numpy"):
        name, keys, *rest = numpy.random.get_state()
        state["numpy"] = (name, keys.tolist(), *rest)
    return state


def set_random_state(state: dict[str, Any]) -> None:
    torch.set_rng_state(state["torch"])
    random.setstate(state["python"])
    if "cuda" in state and torch.cuda.is_available():  # a stored incident may hold only the current GPU's
        torch.cuda.set_rng_state(state["cuda"])
    if "cudas" in state and torch.cuda.is_available():
        torch.cuda.set_rng_state_all(state["cudas"][: torch.cuda.device_count()])
    if "numpy" in state and (numpy := sys.modules.get("numpy")):
        numpy.random.set_state(state["numpy"])


def named_state(model: nn.Module) -> dict[str, Tensor]:
    """Unlike a state dict, with the buffers that are not persistent."""
    return dict(chain(model.named_parameters(), model.named_buffers()))


@contextmanager
def left_as_found(model: nn.Module) -> Iterator[None]:
    """The block works on copies of the weights and buffers, with no gradients. It may change anything."""
    tensors = [(tensor, tensor.data, tensor.grad) for tensor in named_state(model).values()]
    # Plain attributes too, since modules cache tables and count steps in them.
    tables = [(table, dict(table)) for module in model.modules() for table in _tables(module)]
    randomness = random_state()
    try:
        for tensor, data, _ in tensors:
            tensor.grad, tensor.data = None, data.clone()
        yield
    finally:
        for tensor, data, gradient in tensors:
            tensor.grad, tensor.data = None, data
            tensor.grad = gradient
        for table, contents in tables:
            table.clear()
            table.update(contents)
        set_random_state(randomness)


def _tables(module: nn.Module) -> list[dict[str, Any]]:
    return [] if isinstance(module, torch.jit.ScriptModule) else [vars(module), module._buffers, module._parameters]


def is_finite(tensor: Tensor) -> bool:
    return bool((tensor.coalesce().values() if tensor.is_sparse else tensor).isfinite().all())


def is_spoilt(buffer: Tensor, before: Tensor | None) -> bool:
    """A -inf that was there before the step is a mask, and no fault."""
    if is_finite(buffer):
        return False
    if before is None or buffer.is_complex():
        return buffer.is_complex() or not bool((buffer.isfinite() | buffer.isneginf()).all())
    masked = buffer.isneginf() & before.isneginf().any()
    return not bool((buffer.isfinite() | masked).all())


def is_newly_spoilt(buffer: Tensor, before: Tensor | None) -> bool:
    return is_spoilt(buffer, before) and not (before is not None and is_spoilt(before, before))


def sum_is_finite(tensors: list[Tensor]) -> bool:
    """One wait on each device while all is well. False may also be a mere overflow of the sum."""
    by_device: dict[torch.device, list[Tensor]] = {}
    for tensor in tensors:
        by_device.setdefault(tensor.device, []).append(tensor._values() if tensor.is_sparse else tensor)
    with torch.no_grad():
        for device, some in by_device.items():
            totals = [tensor.sum() for tensor in some] if device.type == "cpu" else torch._foreach_norm(some)
            if not torch.stack(totals).sum().isfinite():
                return False
    return True


def nonfinite_among(tensors: list[Tensor]) -> list[Tensor]:
    return [] if sum_is_finite(tensors) else [tensor for tensor in tensors if not is_finite(tensor)]
