"""Measuring how much of a dtype's range each module uses, operation by operation."""

import math
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from nanbench.precision import cuda_rules
from nanbench.torch_compat.private import TorchDispatchMode
from nanbench.tracing.calls import PRODUCTS, Call, is_real_or_complex
from nanbench.tracing.sites import Site, Sites

_KEPT_IN_FP32 = cuda_rules.FP32 | cuda_rules.FP32_UNLESS_DTYPE_GIVEN | {"safe_softmax"}


@dataclass(frozen=True)
class ModuleRange:
    """This is the largest value in one module, and how much of its gradient is too small."""

    largest: float
    bits: float  # doublings left before the dtype's limit; negative past it
    op: str | None  # that made the largest value
    underflow: float | None  # the share of its non-zero gradients that lie below the smallest normal number


class RangeMeter(TorchDispatchMode):
    """Reads the values that are held in `dtype`."""

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self._dtype = dtype
        self._sites = Sites()
        self._last_op = ""
        self._peaks: dict[str, tuple[float, str | None]] = {}
        self._gradients: dict[str, list[int]] = defaultdict(lambda: [0, 0])

    @contextmanager
    def measuring(self, model: nn.Module) -> Iterator[None]:
        with self._sites.following(model), self:
            yield

    def ranges(self) -> dict[str, ModuleRange]:
        """Returns them with the tightest first."""
        limit = torch.finfo(self._dtype).max
        ranges = {}
        for module, (peak, op) in sorted(self._peaks.items(), key=lambda item: -item[1][0]):
            small, nonzero = self._gradients[module]
            ranges[module] = ModuleRange(
                peak, math.log2(limit) - math.log2(peak), op, small / nonzero if nonzero else None
            )
        return ranges

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        call = Call(func, args, kwargs or {})
        site = self._sites.current(func, call.operands)
        result = func(*args, **call.kwargs)
        # An emulated half product is an fp32 one, and then a cast.
        if call.name == "to" and self._last_op in PRODUCTS:
            site = replace(site, op=self._last_op)
        if call.computes:
            for values in self._held(call, [output for output in call.outputs(result) if output.numel()], site):
                if site.phase == "forward":
                    self._read_activation(call, values, site)
                elif call.name in PRODUCTS or call.name == "to":
                    self._read_gradient(values, site)
            self._last_op = call.name
        return result

    def _held(self, call: Call, outputs: list[Tensor], site: Site) -> list[Tensor]:
        return [output for output in outputs if output.dtype == self._dtype]

    def _read_activation(self, call: Call, values: Tensor, site: Site) -> None:
        low, high = map(float, values.nan_to_num(0, 0, 0).aminmax())
        # Masks are large and negative by design. A product that is as negative overflows all the same.
        is_signed = call.name in PRODUCTS - {"baddbmm"} or (call.name == "to" and -low < torch.finfo(self._dtype).max)
        peak = max(high, -low) if is_signed else high
        if peak > self._peaks.get(site.module, (0, None))[0]:
            self._peaks[site.module] = peak, site.op

    def _read_gradient(self, values: Tensor, site: Site) -> None:
        counts = self._gradients[site.module]
        nonzero = int(values.count_nonzero())
        counts[0] += nonzero - int((values.abs() >= torch.finfo(self._dtype).smallest_normal).sum())
        counts[1] += nonzero


class ForecastingMeter(RangeMeter):
    """In an fp32 pass, it reads the values that autocast would hold in `dtype`: products, and what is made of them."""

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__(dtype)
        self._half: WeakSet[Any] = WeakSet()
        self._switch = _AutocastSwitch()

    @contextmanager
    def forecasting(self) -> Iterator[None]:
        """Autocast to fp32 changes nothing, but shows where the model turns it off."""
        devices = ("cpu", "cuda")
        before = [(device, torch.is_autocast_enabled(device), torch.get_autocast_dtype(device)) for device in devices]
        try:
            for device in devices:
                torch.set_autocast_enabled(device, True)
                torch.set_autocast_dtype(device, torch.float32)
            with self._switch:
                yield
        finally:
            for device, enabled, dtype in before:
                torch.set_autocast_enabled(device, enabled)
                torch.set_autocast_dtype(device, dtype)

    def _held(self, call: Call, outputs: list[Tensor], site: Site) -> list[Tensor]:
        operands = [
            tensor for tensor in call.operands if is_real_or_complex(tensor) and tensor.dim() and tensor.numel()
        ]
        if site.phase == "backward":
            return outputs if call.name in PRODUCTS else []
        if not self._switch.on:
            return []
        if call.name in PRODUCTS or "attention" in call.name:
            held = [*outputs[:1], *operands[call.name == "baddbmm" : 3]]  # the operands are cast to half too
        elif call.name not in _KEPT_IN_FP32 and self._follows_half(call, operands):
            held = outputs[:1]
        else:
            return []
        self._half.update(output.untyped_storage() for output in outputs[:1])
        return held

    def _follows_half(self, call: Call, operands: list[Tensor]) -> bool:
        """An fp32 operand promotes an elementwise result, unless it is written in place."""
        promotes = torch.Tag.pointwise in call.op.tags and not call.written
        deciding = operands if promotes else operands[:1]
        return bool(operands) and all(tensor.untyped_storage() in self._half for tensor in deciding)


class _AutocastSwitch(TorchFunctionMode):
    """This notes whether autocast is on for the current call.

    By the time that a dispatch mode sees an op, it is always off.
    """

    on = True

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.on = torch.is_autocast_enabled("cpu") and torch.is_autocast_enabled("cuda")
        return func(*args, **(kwargs or {}))
