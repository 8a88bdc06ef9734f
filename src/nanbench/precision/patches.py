"""Replacing an attribute for a while."""

from contextlib import ExitStack
from typing import Any


def patch(stack: ExitStack, owner: Any, name: str, value: Any) -> None:
    """Until `stack` closes."""
    if name in vars(owner):
        stack.callback(setattr, owner, name, vars(owner)[name])
    else:
        stack.callback(delattr, owner, name)
    setattr(owner, name, value)
