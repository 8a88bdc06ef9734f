"""What the monitor is set to do, and where what it finds goes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from torch import nn

from nanbench.findings.finding import Finding
from nanbench.findings.ledger import Tally
from nanbench.findings.page import Curves


class Outlet(Protocol):
    """The command's outlet writes findings.json. That of a `Watch` gives warnings."""

    def note(self, text: str) -> None: ...

    def saw_training(self, rank: int | None) -> None: ...

    def tell(self, finding: Finding) -> None: ...

    def withdraw(self, finding: Finding, reason: str) -> None: ...

    def describe(self, course: list[str]) -> None: ...

    def tell_mend(self, finding: Finding, step: int) -> None: ...

    def tally(self, changes: Sequence[Tally]) -> None: ...

    def fail(self, step: int, *, is_ending: bool) -> None: ...

    def draw(self, curves: Curves) -> None: ...

    def finish(self, recovered: bool | None, unchecked: str | None) -> None: ...


@dataclass(frozen=True)
class Setup:
    """It is the same for every model of a process."""

    outlet: Outlet
    incidents: Path
    most_incidents: int = 3
    mends: bool = False
    may_sample: bool = True
    is_emulated: bool = False
    has_page: bool = True
    model: nn.Module | None = None  # if the user has named the one model
    precision: str | None = None  # likewise
    board: Callable[[str, float, int], None] | None = None  # it gets each point of each curve, with its update
