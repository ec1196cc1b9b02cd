"""The device, the encoder's precision on it, and memory budgets."""

import os

import torch

from data import InputError
from runtime.config import Settings

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
ASSUMED_HOST_BYTES = 16e9  # where the operating system has no sysconf


def select_device(settings: Settings) -> torch.device:
    """Resolve --device. Under torchrun, each process takes its own GPU.

    Raises InputError if the device is absent.
    """
    cuda_devices = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    available = ["cpu", *cuda_devices]
    if torch.backends.mps.is_available():
        available.append("mps")

    name = settings.device
    if name == "auto" and torch.cuda.is_available():
        name = "cuda"
    elif name == "auto":
        name = "mps" if "mps" in available else "cpu"
    if name == "cuda" and cuda_devices:
        name = cuda_devices[int(os.environ.get("LOCAL_RANK", 0)) % len(cuda_devices)]
    if name not in available:
        raise InputError(
            f"--device {settings.device} is not present. Present: {', '.join(available)}"
        )
    if name in cuda_devices:
        torch.cuda.set_device(name)
    return torch.device(name)


def list_fast_precisions(device: torch.device) -> list[str]:
    """fp32, and the 16-bit precisions that `device` accelerates. The last is the best."""
    if device.type == "cuda":
        is_ampere_or_later = torch.cuda.get_device_capability(device)[0] >= 8
        return ["fp32", "fp16", "bf16"] if is_ampere_or_later else ["fp32", "fp16"]
    if device.type == "cpu" and torch.cpu._is_avx512_bf16_supported():
        return ["fp32", "bf16"]
    return ["fp32"]


def select_precision(
    settings: Settings, stored_precision: str | None = None, prefer_fp32_on_cpu: bool = False
) -> str:
    """Resolve --precision to a key of DTYPES.

    `auto` is an existing run's `stored_precision` if the device is fast at it, else the fastest.
    Raises InputError for fp16 on MPS.
    """
    device = select_device(settings)
    if device.type == "mps" and settings.precision == "fp16":
        raise InputError("--precision fp16 needs loss scaling, which MPS lacks. Use fp32")
    if settings.precision != "auto":
        return settings.precision
    fast_precisions = list_fast_precisions(device)
    if stored_precision in fast_precisions:
        return stored_precision
    if device.type == "cpu" and prefer_fp32_on_cpu:
        return "fp32"
    return fast_precisions[-1]


def get_memory_budget(
    requested_gb: float | None, device: torch.device, fraction: float, max_host_gb: float
) -> float:
    """In bytes: `requested_gb`, else `fraction` of the GPU's memory, or of RAM up to a maximum."""
    if requested_gb is not None:
        return requested_gb * 1e9
    if device.type == "cuda":
        return fraction * torch.cuda.get_device_properties(device).total_memory
    host_bytes = ASSUMED_HOST_BYTES
    if hasattr(os, "sysconf"):
        host_bytes = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return min(fraction * host_bytes, max_host_gb * 1e9)
