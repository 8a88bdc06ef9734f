"""One write of --mend to a user's run. It needs no torch, so that a stored report prints at once."""

from dataclasses import dataclass
from typing import Literal

from nanbench.remedies.remedy import Remedy

Action = Literal["dropped_update", "restored_state", "applied_remedy", "moved_backward", "scaled_weight"]


@dataclass(frozen=True)
class Change:
    """`target` is the scaled weight, or the model that has the remedy if there are several."""

    action: Action
    target: str | None = None
    remedy: Remedy | None = None
