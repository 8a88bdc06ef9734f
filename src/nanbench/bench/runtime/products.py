"""fp32 matrix products through oneDNN, which on AMD's recent CPUs takes under half the time of torch's default."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from nanbench.bench.runtime.devices import cpu_has

_PROBE_SIZE = 128
_LOST_IN_BF16 = 1 + 2**-20


@contextmanager
def _bf16_allowed() -> Iterator[None]:
    """Allowing bf16 is torch's only way to hand an fp32 product to oneDNN."""
    products: Any = getattr(torch.backends.mkldnn, "matmul")  # noqa: B009 (its stubs lack the name)
    before = products.fp32_precision
    products.fp32_precision = "bf16"
    try:
        yield
    finally:
        products.fp32_precision = before


@functools.cache
def _onednn_keeps_fp32() -> bool:
    """oneDNN takes up that permission only on a CPU with AMX. A product that bf16 would round confirms it."""
    if not cpu_has("avx512_bf16") or cpu_has("amx_tile"):
        return False
    operand = torch.full((_PROBE_SIZE, _PROBE_SIZE), _LOST_IN_BF16)
    with _bf16_allowed():
        return torch.equal(operand @ torch.eye(_PROBE_SIZE), operand)


@contextmanager
def fast_products(device: torch.device) -> Iterator[None]:
    """Every operand and sum stays in fp32. Only the order of the sums changes, as between two kinds of CPU."""
    if device.type == "cpu" and _onednn_keeps_fp32():
        with _bf16_allowed():
            yield
    else:
        yield
