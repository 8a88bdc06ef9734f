"""Changes that mend a step. Each can be printed, stored, applied and undone."""

from nanbench.remedies import kinds  # noqa: F401 (a stored remedy is read by finding its kind among the subclasses)
