"""The processes that train one run together, as `torchrun` starts them.

An update has the same batches whatever their number, and they are dealt out in turn.
"""

import os
import platform
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as distributed
from torch import Tensor

from nanbench.bench.config.schema import Config
from nanbench.errors import InputError


@dataclass(frozen=True)
class Ranks:
    """This is one process's place among them, and its way to share numbers with the others."""

    rank: int = 0
    size: int = 1

    @classmethod
    def of(cls, config: Config) -> "Ranks":
        ranks = cls(int(os.environ.get("RANK", "0")), int(os.environ.get("WORLD_SIZE", "1")))
        if "world_size" in config.model_fields_set and config.world_size != ranks.size:
            raise InputError(
                f'"world_size" is {config.world_size}, but this run has {ranks.size} process(es). Start that many with '
                "--processes or torchrun, or leave the setting out: the batch is the same with any number."
            )
        if ranks.size == 1:
            return ALONE
        if not {"RANK", "MASTER_ADDR", "MASTER_PORT"} <= set(os.environ):
            raise InputError(f"WORLD_SIZE is {ranks.size}, but no other process is named. Unset it, or use torchrun.")
        stages = filter(None, (config, config.pretraining))
        batches = min(stage.batches.accumulate * stage.batches.enlarge for stage in stages)
        if ranks.leads and batches < ranks.size:
            advice = 'Raise "batches.accumulate" and lower "batches.seconds" to use them all.'
            print(f"nanbench: only {batches} of {ranks.size} processes get a batch. {advice}", file=sys.stderr)
        return ranks

    @property
    def leads(self) -> bool:
        """Says whether this is the one that writes."""
        return self.rank == 0

    def share(self, batches: int) -> range:
        return range(self.rank, batches, self.size)

    @contextmanager
    def together(self, device: torch.device) -> Iterator[None]:
        """The other methods work only inside this block, and every rank must call them in the same order."""
        if self.size == 1:
            yield
            return
        with in_contact():
            distributed.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo")
        yield
        # Not after a failure: under NCCL this waits for every rank, and the others are still in an all-reduce.
        distributed.destroy_process_group()

    def total(self, *values: float) -> list[float]:
        if self.size > 1:
            return _summed(torch.tensor(values, dtype=torch.float64)).tolist()
        return list(values)

    def gather[T](self, value: T) -> list[T]:
        values: list[Any] = [value] * self.size
        if self.size > 1:
            with in_contact():
                distributed.all_gather_object(values, value)
        return values

    def largest(self, peaks: dict[str, float]) -> dict[str, float]:
        everyones = self.gather(peaks)
        return {name: max(some.get(name, 0.0) for some in everyones) for own in everyones for name in own}

    def local_seconds(self, seconds: float) -> float:
        """Sums them over the ranks on this machine."""
        return sum(spent for node, spent in self.gather((platform.node(), seconds)) if node == platform.node())

    def summed(self, tensor: Tensor) -> Tensor:
        """Sums in place, and on the tensor's own device."""
        return _summed(tensor) if self.size > 1 else tensor

    def maximum(self, tensor: Tensor) -> Tensor:
        """Takes the maximum in place, as `summed` does the sum."""
        if self.size > 1:
            with in_contact():
                distributed.all_reduce(tensor, distributed.ReduceOp.MAX)
        return tensor

    def average(self, buffers: list[Tensor], *, counted: bool) -> None:
        """Averages the buffers, so that a statistic which one rank has poisoned reaches them all.

        In fp64 a constant stays what it was.
        """
        if self.size == 1:
            return
        floating = [buffer for buffer in buffers if buffer.is_floating_point()]
        (ranks,) = self.total(counted)
        sums = summed_as_one([buffer.double() if counted else torch.zeros_like(buffer).double() for buffer in floating])
        for buffer, total in zip(floating, sums, strict=True):
            buffer.copy_(total / ranks)


ALONE = Ranks()


@contextmanager
def in_contact() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if not (isinstance(error, distributed.DistError) or "gloo" in str(error).lower()):
            raise
        reason = str(error).partition("\n")[0].rpartition("] ")[2].partition(". ")[0]
        raise ConnectionError(
            f"lost contact with another process of this run ({reason}). The same command goes on from the checkpoint."
        ) from None


def _summed(tensor: Tensor) -> Tensor:
    with in_contact():
        distributed.all_reduce(tensor)
    return tensor


def summed_as_one(tensors: list[Tensor]) -> list[Tensor]:
    if not tensors:
        return []
    parts = _summed(torch.cat([tensor.flatten() for tensor in tensors])).split([tensor.numel() for tensor in tensors])
    return [part.view(tensor.shape) for part, tensor in zip(parts, tensors, strict=True)]
