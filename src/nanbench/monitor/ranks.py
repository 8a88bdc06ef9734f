"""Acting together with the other ranks. They meet only straight after a backward pass that they all take."""

import json
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from nanbench.precision.collectives import is_distributed
from nanbench.precision.nested import recast
from nanbench.precision.patches import patch


def own_rank() -> int | None:
    return dist.get_rank() if is_distributed() else None


def is_fsdp2(module: nn.Module) -> bool:
    return hasattr(type(module), "_get_fsdp_state")


def is_sharded_otherwise(module: nn.Module) -> bool:
    """By the first FSDP, or by DeepSpeed's ZeRO-3. A replay would upset their bookkeeping."""
    return type(module).__name__ == "FullyShardedDataParallel" or any(
        hasattr(each, "ds_id") for each in module._parameters.values()
    )


def is_parallel(module: nn.Module) -> bool:
    return isinstance(module, nn.parallel.DistributedDataParallel) or is_fsdp2(module)


@dataclass(frozen=True)
class Ranks:
    group: Any
    device: torch.device  # the model's own, as a script need not have set a current one
    is_sharded: bool

    @classmethod
    def of(cls, wrappers: Iterable[nn.Module]) -> "Ranks | None":
        """At a forward pass through these. None unless every rank will take its backward pass together."""
        for wrapper in wrappers if is_distributed() else ():
            device = next(wrapper.parameters()).device
            if is_fsdp2(wrapper):
                return cls(None, device, is_sharded=True)
            if wrapper.require_backward_grad_sync and not wrapper._join_config.enable:  # type: ignore[union-attr]
                return cls(wrapper.process_group, device, is_sharded=False)
        return None

    def anywhere(self, is_so: bool) -> bool:
        dist.all_reduce(flag := torch.tensor(float(is_so), device=self.device), dist.ReduceOp.MAX, self.group)
        return bool(flag)

    def everyones(self, value: Any) -> list[Any]:
        """Of plain data, by rank."""
        own = torch.tensor(list(json.dumps(value).encode()), dtype=torch.uint8, device=self.device)
        dist.all_reduce(longest := torch.tensor(len(own), device=self.device), dist.ReduceOp.MAX, self.group)
        padded = nn.functional.pad(own, (0, int(longest) - len(own)), value=ord(" "))
        dist.all_gather(
            texts := [torch.empty_like(padded) for _ in range(dist.get_world_size(self.group))], padded, self.group
        )
        return [json.loads(bytes(text.tolist())) for text in texts]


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
    if dtype := state._mp_policy.param_dtype:
        stack.enter_context(module.register_forward_pre_hook(partial(_cast_inputs, dtype), with_kwargs=True))
    return dtype


def _home(hook: Any) -> str:
    return str(getattr(getattr(hook, "func", hook), "__module__", ""))


def _cast_inputs(dtype: torch.dtype, module: nn.Module, args: Any, kwargs: Any) -> Any:
    return recast((args, kwargs), {torch.float32}, dtype)
