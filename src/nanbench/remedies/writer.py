"""The only code of the watch that changes a user's weights, gradients, buffers or calls. It notes each write."""

from collections.abc import Iterable

import torch
from torch import Tensor

from nanbench.remedies.changes import Change
from nanbench.remedies.plans import Plan
from nanbench.tracing.models import Models
from nanbench.tracing.snapshot import Snapshot
from nanbench.tracing.state import values_of


class Writer:
    """The capture asks it whether a step is to be left out, and whether a backward pass is to leave autocast."""

    def __init__(self) -> None:
        self.is_dropping = False
        self.is_backward_outside = False
        self._changes: list[Change] = []

    def take_changes(self) -> list[Change]:
        """Gives each kind of write since the last call, in their order."""
        changes = list(dict.fromkeys(self._changes))
        self._changes = []
        return changes

    def begin_update(self) -> None:
        self.is_dropping = False

    def carry_out(self, plan: Plan, models: Models) -> None:
        if plan.backward_outside:
            self.is_backward_outside = True
            self._changes.append(Change("moved_backward"))
        if plan.remedy:
            plan.remedy.apply(models.whole, keep_dtypes=True)
            self._changes += [Change("applied_remedy", *part) for part in plan.remedy.by_model(models.split)]

    def restore(self, snapshots: Iterable[Snapshot]) -> None:
        for snapshot in snapshots:
            snapshot.restore(values_only=True)
            self._changes.append(Change("restored_state"))

    def drop_update(self, weights: Iterable[Tensor]) -> None:
        """A script that steps by hand reads zeros. An optimizer's step is left out altogether."""
        self.is_dropping = True
        for weight in weights:
            if weight.grad is not None:
                values_of(weight.grad.detach()).zero_()
        self._changes.append(Change("dropped_update"))

    @torch.no_grad()
    def scale(self, name: str, weight: Tensor, factors: Tensor) -> None:
        weight.mul_(factors.to(weight))
        self._changes.append(Change("scaled_weight", name))
