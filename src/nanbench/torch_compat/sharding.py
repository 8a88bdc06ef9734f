"""Models that are spread over several ranks: telling how, and taking FSDP2 out of the way of a replay."""

from collections.abc import Iterable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from nanbench.torch_compat.nested import recast
from nanbench.torch_compat.patches import patch


def is_fsdp2(module: nn.Module) -> bool:
    return hasattr(type(module), "_get_fsdp_state")


def is_sharded_otherwise(module: nn.Module) -> bool:
    """Says whether it is sharded by the first FSDP, or by DeepSpeed's ZeRO-3.

    A replay would upset their bookkeeping.
    """
    return type(module).__name__ == "FullyShardedDataParallel" or any(
        hasattr(each, "ds_id") for each in module._parameters.values()
    )


def is_parallel(module: nn.Module) -> bool:
    return isinstance(module, nn.parallel.DistributedDataParallel) or is_fsdp2(module)


def joins_ranks_now(wrapper: Any) -> bool:
    """Says whether every rank will take this DDP pass's backward together."""
    return wrapper.require_backward_grad_sync and not wrapper._join_config.enable


def whole_weights(modules: Iterable[nn.Module], *, keep: bool) -> dict[int, Tensor]:
    """Every rank calls it together. They go to the host one by one, so that the gathering itself always fits."""
    found: dict[int, Tensor] = {}
    for weight in {id(weight): weight for module in modules for weight in module.parameters()}.values():
        if hasattr(weight, "full_tensor"):
            whole = weight.detach().full_tensor()  # type: ignore[attr-defined]
            found |= {id(weight): whole.cpu()} if keep else {}
    return found


def unshard(module: nn.Module, stack: ExitStack) -> torch.dtype | None:
    """Takes FSDP2's hooks off until `stack` closes. Returns the dtype in which it computes, if that is another."""
    state = module._get_fsdp_state()  # type: ignore[operator]
    for name in ("_forward_pre_hooks", "_forward_hooks"):
        hooks = getattr(module, name)
        others = type(hooks)((key, hook) for key, hook in hooks.items() if "fsdp" not in _home(hook))
        patch(stack, module, name, others)
    dtype = state._mp_policy.param_dtype
    if dtype:
        stack.enter_context(module.register_forward_pre_hook(partial(_cast_inputs, dtype), with_kwargs=True))
    return dtype


def _home(hook: Any) -> str:
    return str(getattr(getattr(hook, "func", hook), "__module__", ""))


def _cast_inputs(dtype: torch.dtype, module: nn.Module, args: Any, kwargs: Any) -> Any:
    return recast((args, kwargs), {torch.float32}, dtype)
