"""What `trainer.device` and `trainer.precision` mean on this machine, and its memory."""

import os
from contextlib import suppress
from pathlib import Path

import torch

from orthotrain.config import PRECISIONS
from orthotrain.errors import UsageError


def choose_device(setting: str) -> torch.device:
    if setting == "cpu" or (setting == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    index, count = int(setting.partition(":")[2] or 0), torch.cuda.device_count()
    if index >= count:
        raise UsageError(
            f"trainer.device={setting} isn't available: PyTorch {torch.__version__} sees "
            f"{count} GPUs. Use trainer.device=auto."
        )
    return torch.device("cuda", index)


def choose_dtype(setting: str, device: torch.device) -> torch.dtype:
    """The activations' dtype: by default fp32 on a CPU, and bf16 on a GPU that has it."""
    if setting == "auto" and device.type == "cuda":
        setting = "bf16" if torch.cuda.get_device_capability(device) >= (8, 0) else "fp16"
    dtype: torch.dtype = getattr(torch, PRECISIONS.get(setting, "float32"))
    return dtype


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu"


def precision_name(dtype: torch.dtype) -> str:
    """The value of `trainer.precision` that gives this dtype."""
    return next(name for name, spelled in PRECISIONS.items() if getattr(torch, spelled) == dtype)


def host_memory() -> int:
    """The bytes of this machine, or of its container if that has fewer."""
    total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    for limit in "memory.max", "memory/memory.limit_in_bytes":  # cgroup v2 and v1
        with suppress(OSError, ValueError):  # no container, or one whose limit is "max"
            total = min(total, int(Path("/sys/fs/cgroup", limit).read_text()))
    return total
