"""What the report says of a mend. It is made from the writes, so it can neither deny a change nor claim one."""

from collections.abc import Sequence
from typing import NamedTuple

from nanbench.remedies.changes import Change
from nanbench.remedies.kinds import DropBias

_SKIP_BATCH = "To make that last, skip such a batch in the script."
_CAUSE_REMAINS = "The cause remains, so make the first remedy part of the script."


class Mend(NamedTuple):
    """This is what --mend did about one finding, and what it could not set right."""

    changes: Sequence[Change] = ()
    obstacle: str | None = None

    @property
    def has_worked(self) -> bool:
        return bool(self.changes) and not self.obstacle

    def words(self, *, is_precisions_fault: bool = False) -> str:
        """Its lines after the first are code. A batch that passes in fp32 is not to blame."""
        if not self.changes:
            return f"Nothing was altered for this: {self.obstacle}."
        remedies = [(each.target, each.remedy) for each in self.changes if each.remedy]
        sentences = [*self._of_update(), *self._of_weights()]
        if remedies:
            parts = (f"{remedy} of {model}" if model else str(remedy) for model, remedy in remedies)
            sentences.append(f"From now on: {'; '.join(parts)}.")
        if self.obstacle:
            return " ".join([*sentences, f"But {self.obstacle}."])
        if not all(isinstance(remedy, DropBias) for _, remedy in remedies):
            sentences.append("A checkpoint, a pickle or a scripted model does not hold this change.")
        if remedies:
            models = " and ".join(model or "the model" for model, _ in remedies)
            sentences.append(f"To make that last, add this where {models} is built:")
        elif {each.action for each in self.changes} <= {"dropped_update", "restored_state"}:
            sentences.append(_CAUSE_REMAINS if is_precisions_fault else _SKIP_BATCH)
        return "\n".join([" ".join(sentences), *(remedy.line or "" for _, remedy in remedies)])

    def _of_update(self) -> list[str]:
        actions = {each.action for each in self.changes}
        sentences = ["Dropped this update."] if "dropped_update" in actions else []
        if "restored_state" in actions:
            sentences.append(f"The watch {'tried to undo' if self.obstacle else 'put back'} what it had changed.")
        if "moved_backward" in actions:
            sentences.append("backward() now runs outside autocast. To make that last, move it out.")
        return sentences

    def _of_weights(self) -> list[str]:
        names = [str(each.target) for each in self.changes if each.action == "scaled_weight"]
        if not names:
            return []
        return [
            f"From now on, a head whose logits grow further has its part of {', '.join(sorted(names))} scaled back.",
            "Only weights change, so checkpoints stay plain.",
        ]
