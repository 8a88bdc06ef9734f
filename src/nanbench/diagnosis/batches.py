"""Copies of a user's batch, and other choices of its samples."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from nanbench.torch_compat.nested import map_tensors, tensors_in


def copied(batch: Any) -> Any:
    """A model may write into its input, and a gradient must not reach the user's own graph."""
    return map_tensors(lambda tensor: tensor.detach().clone().requires_grad_(tensor.requires_grad), batch)


def batch_size(batch: Any) -> int:
    sizes = Counter(len(tensor) for tensor in tensors_in(batch) if tensor.dim())
    return sizes.most_common(1)[0][0] if sizes else 0


def take(batch: Any, indices: Sequence[int], *, cut_padding: bool = False) -> Any:
    """These samples, in this order. With `cut_padding`, for models that need the longest to fill the batch."""
    size = batch_size(batch)
    rows = list(indices)
    longest = {}
    if cut_padding:
        lengths = [tensor for tensor in tensors_in(batch) if tensor.shape == (size,) and not tensor.is_floating_point()]
        longest = {int(tensor.max()): int(tensor[rows].max()) for tensor in lengths}

    def pick(tensor: Tensor) -> Tensor:
        if not tensor.dim() or len(tensor) != size:
            return tensor
        axis = next((axis for axis in range(1, tensor.dim()) if tensor.shape[axis] in longest), None)
        if axis is None:
            return tensor[rows]
        return tensor[rows].narrow(axis, 0, longest[tensor.shape[axis]])

    return map_tensors(pick, batch, lambda items: [items[row] for row in rows] if len(items) == size else items)
