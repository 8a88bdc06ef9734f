"""`--mend`: put back what a failure spoilt, apply the smallest proven remedy, and let the run go on."""

from typing import Any, NamedTuple

import torch
from torch import nn

from nanbench.diagnosis.state import is_newly_spoilt
from nanbench.remedies.kinds import LeaveOutSamples, LowerLossScale
from nanbench.remedies.remedy import Remedy
from nanbench.watching.inquiry import Case
from nanbench.watching.launching import MOST_MENDS
from nanbench.watching.tape import Node, Snapshot


class Mend(NamedTuple):
    done: bool
    words: str


def spoilt_buffers(calls: list[Node]) -> list[Snapshot]:
    """Each with its last value that was still sound."""
    found = {}
    for shot in (shot for call in calls for shot in call.buffers):
        if (now := shot.table.get(shot.name)) is not None and is_newly_spoilt(now, shot.before):
            found[id(shot.table), shot.name] = shot
    return list(found.values())


def _plan(case: Case | None) -> Remedy | None:
    """Leaving samples out and a lower scale both come to dropping this update."""
    if case is None or not (case.proven or case.droppable):
        return None
    return case.proven or next(
        (cure for cure in case.diagnosis.cures if isinstance(cure, LeaveOutSamples | LowerLossScale)), None
    )


def _agreed(remedy: Remedy | None) -> Remedy | None:
    """The ranks share their gradients, so all have failed, and all must change alike. The first with a remedy leads."""
    everyones: list[Any] = [None] * torch.distributed.get_world_size()
    torch.distributed.all_gather_object(everyones, remedy and remedy.to_json())
    return next((Remedy.from_json(text) for text in everyones if text), None)


class Mender:
    def __init__(self) -> None:
        self._tries = 0

    @property
    def has_given_up(self) -> bool:
        return self._tries > MOST_MENDS

    def mend(self, case: Case | None, model: nn.Module, calls: list[Node], *, with_other_ranks: bool) -> Mend:
        remedy = _agreed(_plan(case)) if with_other_ranks else _plan(case)
        if remedy is None:
            return Mend(
                False, "Nothing was altered: no remedy that can be applied to a live run works. The code must change."
            )
        self._tries += 1
        if self.has_given_up:
            return Mend(False, f"Nothing was altered: the watch gives up after {MOST_MENDS} mends.")
        if remedy.changes_model:
            remedy.apply(model)
        shots = spoilt_buffers(calls)
        for table, name, before in shots:
            table[name].data = before.to(table[name].dtype, copy=True)
        restored = f"Put back {len(shots)} buffer(s). " * bool(shots)
        if not remedy.changes_model:
            lasting = (
                "repair or remove those samples" if isinstance(remedy, LeaveOutSamples) else "skip it in the script"
            )
            return Mend(True, f"{restored}Dropped this update. To make that last, {lasting}.")
        return Mend(
            True,
            f"{restored}From now on: {remedy}. To make that last, add this where the model is built:\n{remedy.line}",
        )
