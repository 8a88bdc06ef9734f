"""Replacing a part of torch for a while. Nothing is replaced that the table here does not name."""

import inspect
import pkgutil
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch

from nanbench.torch_compat import private

_LOADER = "torch.utils.data.dataloader:_BaseDataLoaderIter"
PATCHED = {
    "the watch, to see each update": (
        "torch.nn:Module.__call__",
        "torch.nn:Module.zero_grad",
        "torch.autograd:Function.apply",
        "torch:compile",
        "torch:save",
        "torch.optim:Optimizer.__init__",
        "torch.optim:Optimizer.zero_grad",
        "torch.optim:Optimizer.step",  # in each subclass that the script uses
        "torch.amp:GradScaler.scale",
        "torch.amp:GradScaler.step",
        "torch.amp:GradScaler.unscale_",
        "torch.amp:GradScaler.update",
        "torch.nn.utils:clip_grad_norm_",
        "torch.nn.utils.clip_grad:clip_grad_norm_",
        f"{_LOADER}.__next__",
        f"{_LOADER}._next_index",
        f"{_LOADER}._reset",
    ),
    "a replay, to run alone and in another precision": (
        "torch:autocast.__enter__",
        "torch.nn:DataParallel.forward",
        "torch.nn.parallel:DistributedDataParallel.forward",
        "torch.nn:SyncBatchNorm.forward",
        "torch.nn.functional:scaled_dot_product_attention",
    ),
    "--emulate, to show the script a GPU": (
        "torch:autocast.__init__",
        "torch:autocast.__exit__",
        "torch.amp:GradScaler.__init__",
        "torch.nn:Module.cuda",
        "torch:load",
    ),
}
_NAMES = {name for names in PATCHED.values() for name in names}
Wrapper = Callable[[Any], Any]  # from what is there, to what stands in for it


def what_torch_lacks() -> str | None:
    """Says why the watch must keep out of this torch. It is None if every name is there."""
    missing = [*private.MISSING, *(name for name in sorted(_NAMES) if not _exists(name))]
    if not missing:
        return None
    return f"torch {torch.__version__} has no {', '.join(name.replace(':', '.') for name in missing)}"


def _exists(name: str) -> bool:
    try:
        pkgutil.resolve_name(name)
    except (AttributeError, ImportError):
        return False
    return True


def wrap(stack: ExitStack, name: str, wrapper: Wrapper, subclass: type | None = None) -> None:
    """Puts `wrapper(stock)` in the place of a name of the table, until `stack` closes."""
    if name not in _NAMES:
        raise KeyError(f"{name} is not in the table of patches.")
    home, _, path = name.partition(":")
    owner_path, _, attribute = path.rpartition(".")
    owner = subclass or pkgutil.resolve_name(f"{home}:{owner_path}")
    patch(stack, owner, attribute, wrapper(inspect.getattr_static(owner, attribute)))


def patch(stack: ExitStack, owner: Any, name: str, value: Any) -> None:
    """Sets an attribute of one object until `stack` closes."""
    if name in vars(owner):
        stack.callback(setattr, owner, name, vars(owner)[name])
    else:
        stack.callback(delattr, owner, name)
    setattr(owner, name, value)
