"""Acting together with the other ranks. They meet only straight after a backward pass that they all take."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from nanbench.torch_compat.collectives import is_distributed
from nanbench.torch_compat.sharding import is_fsdp2, joins_ranks_now


def own_rank() -> int | None:
    return dist.get_rank() if is_distributed() else None


@dataclass(frozen=True)
class Ranks:
    """These are the processes that take one backward pass together."""

    group: Any
    device: torch.device  # the model's own, as a script need not have set a current one
    is_sharded: bool

    @classmethod
    def of(cls, wrappers: Iterable[nn.Module]) -> "Ranks | None":
        """Call it at a forward pass through these.

        Returns None unless all ranks will take the backward pass together.
        """
        for wrapper in wrappers if is_distributed() else ():
            device = next(wrapper.parameters()).device
            if is_fsdp2(wrapper):
                return cls(None, device, is_sharded=True)
            if joins_ranks_now(wrapper):
                return cls(wrapper.process_group, device, is_sharded=False)
        return None

    def anywhere(self, is_so: bool) -> bool:
        flag = torch.tensor(float(is_so), device=self.device)
        dist.all_reduce(flag, dist.ReduceOp.MAX, self.group)
        return bool(flag)

    def everyones(self, value: Any) -> list[Any]:
        """Returns every rank's value, which must be plain data."""
        own = torch.tensor(list(json.dumps(value).encode()), dtype=torch.uint8, device=self.device)
        longest = torch.tensor(len(own), device=self.device)
        dist.all_reduce(longest, dist.ReduceOp.MAX, self.group)
        padded = nn.functional.pad(own, (0, int(longest) - len(own)), value=ord(" "))
        texts = [torch.empty_like(padded) for _ in range(dist.get_world_size(self.group))]
        dist.all_gather(texts, padded, self.group)
        return [json.loads(bytes(text.tolist())) for text in texts]
