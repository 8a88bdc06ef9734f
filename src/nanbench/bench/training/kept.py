"""The checkpoints that a run keeps from its held-out checks: the best, and the recent ones."""

from pathlib import Path
from typing import Any

from nanbench.tensor_files import save

FOLDER = "checkpoints"
BEST = "best.pt"
_RECENT = 3


class SavedCheckpoints:
    """This is a run's folder of checkpoints, from which it removes those that are no longer wanted."""

    def __init__(self, run: Path) -> None:
        self._folder = run / FOLDER

    def path(self, update: int) -> Path:
        return self._folder / f"update-{update}.pt"

    def updates(self) -> list[int]:
        numbers = (path.stem.removeprefix("update-") for path in self._folder.glob("update-*.pt"))
        return sorted(int(number) for number in numbers if number.isdecimal())

    def add(self, update: int, state: dict[str, Any], best: int) -> None:
        save(state, self.path(update))
        earlier = [each for each in self.updates() if each <= update]
        oldest = earlier[-_RECENT:][0]
        for each in self.updates():
            if each > update or (each < oldest and each != best):
                self.path(each).unlink()
        (self._folder / BEST).unlink(missing_ok=True)
        if self.path(best).exists():
            (self._folder / BEST).symlink_to(self.path(best).name)

    def clear(self) -> None:
        for path in (self._folder / BEST, *map(self.path, self.updates())):
            path.unlink(missing_ok=True)
