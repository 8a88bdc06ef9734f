"""Whether a mended run came back."""

from nanbench.detectors.detector import Run

_LEARNED = 0.1  # of its first loss, which a run must have gained to have a level to come back to


class Recovery:
    """The loss has come back if it is within a quarter of what it had gained."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._count: int | None = None  # of the updates at the first mend

    @property
    def has_begun(self) -> bool:
        return self._count is not None

    def note_mend(self) -> None:
        history = self._run.history
        if self._count is None:
            self._count = history.count
            history.level_before_mend = history.best.loss if history.best else history.level

    def has_recovered(self) -> bool | None:
        """It is None without a mend, and where the loss had no earlier level or had not fallen by the end."""
        if self._count is None:
            return None
        history = self._run.history
        level = history.level_before_mend
        if history.count == self._count:
            return False
        if not self._count:
            return None
        gained = history.first_loss - level
        if history.level > level + max(gained, abs(level)) / 4:
            return False
        if history.first_loss - history.level > _LEARNED * abs(history.first_loss):
            return True
        return None
