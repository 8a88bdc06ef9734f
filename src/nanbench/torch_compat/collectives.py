"""Letting one rank run a step alone. A collective that it entered by itself would hang, or be answered by another's."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from typing import Any

import torch.distributed as dist
from torch import Tensor

from nanbench.torch_compat import private
from nanbench.torch_compat.nested import map_tensors, tensors_in
from nanbench.torch_compat.patches import patch, wrap
from nanbench.torch_compat.private import TorchDispatchMode

_DONE = SimpleNamespace(wait=lambda *_, **__: True, is_completed=lambda: True)


def is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


class _Refused(TorchDispatchMode):
    """This mode refuses a collective that cannot be answered alone."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if "c10d" in func.namespace:
            raise RuntimeError("the step talks to other ranks, so one rank cannot run it again")
        return func(*args, **(kwargs or {}))


def _reduce(group: Any, tensors: list[Tensor], options: Any) -> Any:
    for tensor in tensors if options.reduceOp == dist.ReduceOp.SUM else ():
        tensor.data.mul_(group.size())
    return _DONE


def _gather(group: Any, outputs: Any, inputs: Any, *_: Any) -> Any:
    (own,) = tensors_in(inputs)
    for output in tensors_in(outputs):
        output.data.view(-1, own.numel()).copy_(own.detach().flatten())
    return _DONE


def _call_inner(wrapper: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The wrapper would also have moved the batch to its card."""
    if wrapper.device_ids:
        device = next(wrapper.parameters()).device
        args, kwargs = map_tensors(lambda tensor: tensor.to(device), (args, kwargs))
    return wrapper.module(*args, **kwargs)


@contextmanager
def alone() -> Iterator[None]:
    """Parallel wrappers call their module directly, and a collective answers as if every rank had this one's data."""
    with ExitStack() as stack:
        wrap(stack, "torch.nn:DataParallel.forward", lambda _: _call_inner)
        wrap(stack, "torch.nn.parallel:DistributedDataParallel.forward", lambda _: _call_inner)
        if is_distributed():
            wrap(stack, "torch.nn:SyncBatchNorm.forward", lambda _: private.BatchNorm.forward)
            stand_ins: dict[str, Any] = dict.fromkeys(("allgather", "_allgather_base", "all_gather_single"), _gather)
            stand_ins |= {"allreduce": _reduce, **dict.fromkeys(("broadcast", "barrier"), lambda *_, **__: _DONE)}
            for name in stand_ins.keys() & dir(dist.ProcessGroup):
                patch(stack, dist.ProcessGroup, name, stand_ins[name])
            stack.enter_context(_Refused())
        yield
