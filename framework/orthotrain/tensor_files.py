"""Reads and writes safetensors files, at any path and with the usual permissions."""

import os
from pathlib import Path

from safetensors import torch as safetensors
from torch import Tensor


def save_tensors(
    tensors: dict[str, Tensor], path: Path, metadata: dict[str, str] | None = None
) -> None:
    """Save with the permissions that the umask gives. The library would allow only the owner."""
    path.touch()
    mode = path.stat().st_mode
    if _is_utf8(path):
        safetensors.save_file(tensors, path, metadata)
    else:
        path.write_bytes(safetensors.save(tensors, metadata))
    if path.stat().st_mode != mode:  # some mounts have one mode for all files, and refuse chmod
        path.chmod(mode)


def load_tensors(path: Path) -> dict[str, Tensor]:
    return safetensors.load_file(path) if _is_utf8(path) else safetensors.load(path.read_bytes())


def _is_utf8(path: Path) -> bool:
    """Whether the path is valid UTF-8. safetensors refuses any other path."""
    return str(path).encode(errors="replace") == os.fsencode(path)
