"""Seeing which samples a DataLoader puts in each batch. It asks its sampler in the order in which it hands them out."""

from collections import deque
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from typing import Any, NamedTuple

from torch.utils.data import dataloader, default_collate

from nanbench.torch_compat import private
from nanbench.torch_compat.patches import wrap

LOADER_FILE = dataloader.__file__
_LOADER = "torch.utils.data.dataloader:_BaseDataLoaderIter"
_ASKED = "_nanbench_asked"


class Loaded(NamedTuple):
    """This is one batch, with where it came from."""

    batch: Any
    dataset: Any
    indices: list[Any]  # empty where the loader does not tell
    is_collated_by_torch: bool


def follow_loaders(
    stack: ExitStack, loading: Callable[[], AbstractContextManager[Any]], note: Callable[[Loaded], None]
) -> None:
    """Each batch is made inside `loading()`, and is then given to `note`."""

    def asking(stock: Any) -> Any:
        def next_index(loader: Any, /) -> Any:
            indices = stock(loader)
            vars(loader).setdefault(_ASKED, deque()).append(indices)
            return indices

        return next_index

    def resetting(stock: Any) -> Any:
        def reset(loader: Any, /, *args: Any, **kwargs: Any) -> None:
            vars(loader).pop(_ASKED, None)
            stock(loader, *args, **kwargs)

        return reset

    def handing_out(stock: Any) -> Any:
        def next_batch(loader: Any, /) -> Any:
            # Workers that were asked before the watch began would put every later name out of step.
            if _ASKED not in vars(loader) and vars(loader).get("_send_idx"):
                vars(loader)[_ASKED] = deque(maxlen=0)
            with loading():
                batch = stock(loader)
            asked = vars(loader).get(_ASKED)
            note(_loaded(loader, batch, asked.popleft() if asked else None))
            return batch

        return next_batch

    wrap(stack, f"{_LOADER}._next_index", asking)
    wrap(stack, f"{_LOADER}._reset", resetting)
    wrap(stack, f"{_LOADER}.__next__", handing_out)


def _loaded(loader: Any, batch: Any, indices: Any) -> Loaded:
    is_known = getattr(loader, "_in_order", True) and getattr(loader, "_dataset_kind", None) == private.MAP_DATASET
    places = list(indices) if is_known and isinstance(indices, list | tuple) else []
    is_by_torch = getattr(loader, "_collate_fn", None) is default_collate
    return Loaded(batch, getattr(loader, "_dataset", None), places, is_by_torch)
