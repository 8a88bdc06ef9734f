"""A model's state and the random state: keeping them, and putting them back."""

import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from nanbench.torch_compat import private
from nanbench.tracing.snapshot import Snapshot, may_remember, plain_tensors


def random_state() -> dict[str, Any]:
    """Returns that of torch, Python and NumPy, in plain types.

    Hugging Face's wav2vec 2.0 draws its masks from NumPy.
    """
    state = {"torch": torch.get_rng_state(), "python": random.getstate()}
    if torch.cuda.is_initialized():
        state["cudas"] = torch.cuda.get_rng_state_all()  # a model may lie on several, or not on the current one
    numpy = sys.modules.get("numpy")
    if numpy:
        name, keys, *rest = numpy.random.get_state()
        state["numpy"] = (name, keys.tolist(), *rest)
    return state


def set_random_state(state: dict[str, Any], device: torch.device | None = None) -> None:
    """A stored state has under "cuda" that of the model's own card, which need not be the one that `device` is."""
    torch.set_rng_state(state["torch"])
    random.setstate(state["python"])
    if "cudas" in state and torch.cuda.is_available():
        torch.cuda.set_rng_state_all(state["cudas"][: torch.cuda.device_count()])
    if "cuda" in state and device and device.type == "cuda":
        torch.cuda.set_rng_state(state["cuda"], device)
    if "numpy" in state and (numpy := sys.modules.get("numpy")):
        numpy.random.set_state(state["numpy"])


def named_state(model: nn.Module) -> dict[str, Tensor]:
    """Unlike a state dict, it has the buffers that are not persistent."""
    return dict(chain(model.named_parameters(), model.named_buffers()))


@contextmanager
def left_as_found(model: nn.Module) -> Iterator[None]:
    """The block works on copies of the weights and buffers, with no gradients. It may change anything."""
    snapshot = Snapshot(filter(may_remember, model.modules()))
    state = named_state(model) | plain_tensors(model)
    tensors = [(tensor, tensor.data, tensor.grad) for tensor in state.values() if not tensor.is_inference()]
    tables = [(table, dict(table)) for module in model.modules() for table in _tables(module)]
    randomness = random_state()
    try:
        for tensor, data, _ in tensors:
            tensor.grad = None
            tensor.data = data.clone()
        yield
    finally:
        for tensor, data, gradient in tensors:
            tensor.grad = None
            tensor.data = data
            tensor.grad = gradient
        for table, contents in tables:
            table.clear()
            table.update(contents)
        snapshot.restore()
        set_random_state(randomness)


def _tables(module: nn.Module) -> list[dict[str, Any]]:
    if isinstance(module, torch.jit.ScriptModule):
        return []
    return [vars(module), private.own_buffers(module), private.own_parameters(module)]


def values_of(tensor: Tensor) -> Tensor:
    """Returns a sparse tensor's stored values, and a sharded one's part on this rank."""
    if tensor.is_sparse:
        return private.sparse_values(tensor)
    return private.local_part(tensor)


def is_finite(tensor: Tensor) -> bool:
    return bool(values_of(tensor).isfinite().all())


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
