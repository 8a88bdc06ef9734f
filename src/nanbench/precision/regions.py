"""Making an autocast region that was opened for a GPU an emulated one, on a CPU."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from nanbench.precision.emulation import emulate
from nanbench.torch_compat.dtypes import HALF_DTYPES
from nanbench.torch_compat.patches import wrap


def emulate_regions(stack: ExitStack, applies_to: Callable[[str], bool], half: torch.dtype | None = None) -> None:
    """`applies_to` gets the name of the module that opens a region. With `half`, each runs in that dtype."""
    kind = torch.autocast
    initialise = kind.__init__
    enter = kind.__enter__
    leave = kind.__exit__

    def begin(
        region: Any,
        device_type: str,
        dtype: torch.dtype | None = None,
        enabled: bool = True,
        cache_enabled: bool | None = None,
    ) -> None:
        own = half or dtype
        opener = sys._getframe(1).f_globals.get("__name__", "")
        if not (device_type in ("cuda", "cpu") and own in HALF_DTYPES and applies_to(opener)):
            initialise(region, device_type, dtype, enabled, cache_enabled)
            return
        initialise(region, "cpu", own, False, cache_enabled)
        region.emulated = own, enabled and (dtype is None or dtype in HALF_DTYPES)
        region.opened = []

    def entered(region: Any) -> Any:
        if not hasattr(region, "emulated"):
            return enter(region)
        dtype, casts = region.emulated
        block = ExitStack()
        region.opened.append(block)
        block.enter_context(emulate(dtype, cast=casts))
        return region

    def left(region: Any, *error: Any) -> Any:
        if hasattr(region, "emulated"):
            return region.opened.pop().close()
        return leave(region, *error)

    wrap(stack, "torch:autocast.__init__", lambda _: begin)
    wrap(stack, "torch:autocast.__enter__", lambda _: entered)
    wrap(stack, "torch:autocast.__exit__", lambda _: left)


@contextmanager
def custom_backwards_emulated() -> Iterator[None]:
    """`custom_bwd` opens the forward pass's region again, which torch turns off where there is no GPU."""
    with ExitStack() as stack:
        emulate_regions(stack, lambda opener: opener == torch.amp.custom_bwd.__module__)
        yield
