"""The one error that the command line shows without a traceback."""

import difflib
from collections.abc import Iterable

# Where this variable is set, a refusal ends with this line, by which the workflow knows not to submit the job again.
IN_WORKFLOW = "NANBENCH_IN_WORKFLOW"
REFUSED = "This job is not tried again in this run."


class InputError(ValueError):
    """Something that the user gave is wrong. The message says what, where and what to do next."""


def suggestion(name: str, valid: Iterable[str]) -> str:
    """Returns a sentence that offers the nearest valid name, or all of them when none is near."""
    names = sorted(valid)
    nearest = difflib.get_close_matches(name.lower(), names, n=1, cutoff=0.5)
    if nearest:
        return f'Did you mean "{nearest[0]}"?'
    return f"Choose from: {', '.join(names)}."


def require_known(kind: str, name: str, valid: Iterable[str], where: object = "") -> None:
    names = list(valid)
    if name not in names:
        prefix = f"{where}: " if where else ""
        raise InputError(f'{prefix}unknown {kind} "{name}". {suggestion(str(name), names)}')
