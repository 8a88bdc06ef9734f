"""Choosing a run's device, setting a GPU's arithmetic, and running out of memory."""

import os
import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from nanbench.bench.config.schema import Gpu
from nanbench.errors import InputError

_CPU_FEATURES = {"bf16": ("avx512_bf16", "amx_bf16", "bf16"), "fp16": ("avx512_fp16", "amx_fp16", "fp16_arith")}


def find_device() -> torch.device:
    """Returns the current GPU, or under torchrun this rank's. Without any, it returns the CPU."""
    if not torch.cuda.is_available():
        if _has_unusable_gpu():
            warnings.warn(
                f"nanbench runs on the CPU, as torch cannot use this machine's GPU. {_driver_advice()}", stacklevel=1
            )
        return torch.device("cpu")
    index = int(os.environ.get("LOCAL_RANK", torch.cuda.current_device()))
    visible = torch.cuda.device_count()
    if index >= visible:
        raise InputError(f"This machine shows {visible} GPU(s), which is fewer than its processes. Start fewer.")
    torch.cuda.set_device(index)
    _require_kernels(index)
    return torch.device("cuda", index)


def precisions_of(device: torch.device) -> tuple[str, ...]:
    has_bf16 = device.type == "cpu" or torch.cuda.is_bf16_supported(False)
    return ("fp32", "bf16", "fp16") if has_bf16 else ("fp32", "fp16")


def has_arithmetic(device: torch.device, precision: str) -> bool:
    """Says whether the device multiplies in this precision itself, and does not only convert it to fp32."""
    if precision == "fp32" or device.type == "cuda":
        return precision in precisions_of(device)
    return any(map(cpu_has, _CPU_FEATURES[precision]))


def has_tf32(device: torch.device) -> bool:
    """It came with Ampere, as bf16 did."""
    return device.type == "cuda" and torch.cuda.is_bf16_supported(False)


def cpu_has(feature: str) -> bool:
    """A torch that cannot tell, as on an older node, says no."""
    return hasattr(torch.cpu, "get_capabilities") and bool(torch.cpu.get_capabilities().get(feature))


def require_gpu() -> None:
    if not torch.cuda.is_available():
        raise InputError(f"This job asked for a GPU, but torch sees none here. {_driver_advice()}")


def _has_unusable_gpu() -> bool:
    return Path("/dev/nvidia0").exists() and os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1")


def _driver_advice() -> str:
    if torch.version.cuda is None:
        return "This torch was built without CUDA."
    return (
        f"Check CUDA_VISIBLE_DEVICES, and that nvidia-smi shows CUDA {torch.version.cuda.partition('.')[0]} or later."
    )


def _require_kernels(index: int) -> None:
    built = [int(found[0]) for name in torch.cuda.get_arch_list() if (found := re.search(r"(?<=^sm_)\d+", name))]
    major, minor = torch.cuda.get_device_capability(index)
    if built and 10 * major + minor < min(built):
        raise InputError(
            f"torch {torch.__version__} has no kernels for a {torch.cuda.get_device_name(index)}. "
            "Install a build for an older CUDA, such as 12.6."
        )


def wait_for(device: torch.device) -> None:
    """Returns once the device has done all the work that was queued for it."""
    if device.type == "cuda" and torch.cuda.is_initialized():
        torch.cuda.synchronize(device)


def set_gpu_arithmetic(settings: Gpu, device: torch.device) -> dict[str, Any] | None:
    """Returns what torch then says, for the record. Left alone, it would use TF32 in convolutions but not products."""
    if device.type != "cuda":
        return None
    products = torch.backends.cuda.matmul
    convolutions = torch.backends.cudnn
    products.allow_tf32 = convolutions.allow_tf32 = settings.tf32
    products.allow_fp16_reduced_precision_reduction = settings.reduced_precision_sums
    products.allow_bf16_reduced_precision_reduction = settings.reduced_precision_sums
    return {
        "tf32_products": products.allow_tf32,
        "tf32_convolutions": convolutions.allow_tf32,
        "fp16_reduced_precision_sums": products.allow_fp16_reduced_precision_reduction,
        "bf16_reduced_precision_sums": products.allow_bf16_reduced_precision_reduction,
        "cuda": torch.version.cuda,
    }


@contextmanager
def enough_memory(advice: str | Callable[[], str]) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not (isinstance(error, torch.OutOfMemoryError | MemoryError) or "DefaultCPUAllocator" in str(error)):
            raise
        raise InputError(f"Out of memory. {advice if isinstance(advice, str) else advice()}") from None
