"""Summing the ranks' gradients, in fp32, once for each optimiser step."""

import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.distributed as distributed
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from nanbench.bench.models.system import Loss
from nanbench.bench.runtime.ranks import Ranks, in_contact, summed_as_one


class _Announcer(nn.Module):
    """DDP wants one `forward` before each backward pass, to see which weights that will reach. The loss shows it."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, loss: Loss) -> Loss:
        return loss


class GradientSharing:
    """DDP sums while the backward pass still runs. It needs a batch on every rank; failing that, they sum after it."""

    def __init__(self, model: nn.Module, masters: list[Tensor], ranks: Ranks) -> None:
        self._ranks = ranks
        self._masters = masters
        self._announcer = _Announcer(model)
        self._master_of: dict[Tensor, Tensor] = dict(zip(model.parameters(), masters, strict=True))
        self._ddp: DistributedDataParallel | None = None
        self._sums: dict[Tensor, Tensor] = {}

    def start_update(self, own_batches: int) -> None:
        (idle,) = self._ranks.total(own_batches == 0)
        if self._ranks.size == 1 or idle:
            self._ddp = None
        elif self._ddp is None:
            # LayerDrop, stages and phases all leave weights unused. The ranks average their buffers themselves.
            with in_contact(), warnings.catch_warnings(action="ignore", category=FutureWarning):
                self._ddp = DistributedDataParallel(
                    self._announcer, broadcast_buffers=False, find_unused_parameters=True
                )
            self._ddp.register_comm_hook(None, self._sum_bucket)

    @contextmanager
    def one_pass(self, *, is_last: bool) -> Iterator[None]:
        with ExitStack() as stack:
            if self._ddp:
                stack.enter_context(in_contact())
            if self._ddp and not is_last:
                stack.enter_context(self._ddp.no_sync())
            yield

    def announced(self, loss: Loss) -> Loss:
        return self._ddp(loss) if self._ddp else loss

    def _sum_bucket(self, _: Any, bucket: distributed.GradBucket) -> torch.futures.Future[Tensor]:
        """DDP's own would sum a half model's gradients in half, where the sum can overflow."""
        own = bucket.buffer()
        weights = bucket.parameters()
        total = own.float()
        for weight, part in zip(weights, total.split([weight.numel() for weight in weights]), strict=True):
            self._sums[self._master_of[weight]] = part.as_strided(weight.shape, weight.stride())

        def done(summing: Any) -> Tensor:
            summing.value()  # which raises if a rank was lost
            return own

        return distributed.all_reduce(total, async_op=True).get_future().then(done)

    def sum_gradients(self) -> None:
        """Sums them into the master weights. One that no rank has used keeps no gradient, as in one process."""
        if self._ranks.size == 1:
            return
        if self._ddp:
            sums = {weight: self._sums[weight] for weight in self._masters if weight.grad is not None}
        else:
            users = self._ranks.total(*(weight.grad is not None for weight in self._masters))
            used = [weight for weight, count in zip(self._masters, users, strict=True) if count]
            own = [torch.zeros_like(weight) if weight.grad is None else weight.grad for weight in used]
            sums = dict(zip(used, summed_as_one([each.float() for each in own]), strict=True))
        for weight, total in sums.items():
            weight.grad = torch.empty_like(weight).copy_(total)  # the fused optimiser wants the weight's layout
