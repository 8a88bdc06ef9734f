"""What every change to a live model returns."""

from collections.abc import Callable

Undo = Callable[[], None]
