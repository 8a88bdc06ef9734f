"""Exceptions that are only the symptom of a non-finite value, or of a dtype's limit."""

import re
import textwrap
import traceback

from torch import Tensor

from nanbench.torch_compat.nested import tensors_in

DEVICE_ASSERTION = "device-side assert"
_WORDS = re.compile(
    r"\bnans?\b|\binf(s|inity|inite)?\b|finite|overflow|invalid values|constraint|between 0 and 1|probabilit|singular"
    r"|positive.definite|converge|ill-conditioned|diverge|explod|out of (range|bounds)",
    re.IGNORECASE,
)


def may_be_numerical(error: BaseException) -> bool:
    return isinstance(error, ArithmeticError | AssertionError) or bool(_WORDS.search(str(error)))


def shows_a_failure(error: BaseException) -> bool:
    """Says whether a NaN or an overflow is seen to be behind it. A healthy script may catch any other, and go on."""
    if not may_be_numerical(error):
        return False
    held = (tensor for tensors in tensors_by_frame(error) for tensor in tensors)
    return "without overflow" in str(error) or any(
        each.is_floating_point() and not each.is_meta and each.isnan().any() for each in held
    )


def is_out_of_memory(error: BaseException) -> bool:
    words = re.search(r"out of memory|can't allocate memory|bad_alloc", str(error), re.IGNORECASE)
    return isinstance(error, MemoryError) or bool(words)


def tensors_by_frame(error: BaseException) -> list[list[Tensor]]:
    """Returns what each frame held when it was raised, the innermost first."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)][::-1]
    held = ([value for value in frame.f_locals.values() if _is_small(value)] for frame in frames)
    return [tensors_in(values) for values in held]


def _is_small(value: object) -> bool:
    """A frame may hold a whole data set, or a namespace that holds itself."""
    if type(value) in (list, tuple, dict):
        items = list(value.values() if isinstance(value, dict) else value)  # type: ignore[call-overload]
        return len(items) < 100 and all(isinstance(item, Tensor | int | float | str | None) for item in items)
    return isinstance(value, Tensor)


def first_line(error: BaseException) -> str:
    words = textwrap.shorten(next(iter(str(error).strip().splitlines()), "")[:1000], 120, placeholder=" …")
    return ": ".join(filter(None, (type(error).__name__, words)))


def symptom_of(error: BaseException | str) -> str:
    """Returns what stays the same when the step is run again in another dtype, or on other samples."""
    return re.sub(r"[\d.e+-]*\d", "", error if isinstance(error, str) else first_line(error))[:48]
