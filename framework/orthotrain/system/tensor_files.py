"""Writes safetensors files with the usual permissions."""

from pathlib import Path

from safetensors.torch import save_file
from torch import Tensor

from orthotrain.errors import UsageError


def save_tensors(
    tensors: dict[str, Tensor], path: Path, metadata: dict[str, str] | None = None
) -> None:
    """Save with the permissions that the umask gives. The library would allow only the owner."""
    require_utf8(path)
    path.touch()
    mode = path.stat().st_mode
    save_file(tensors, path, metadata)
    if path.stat().st_mode != mode:  # some mounts have one mode for all files, and refuse chmod
        path.chmod(mode)


def require_utf8(path: Path) -> None:
    try:
        str(path).encode()
    except UnicodeError as error:
        raise UsageError(f"{path} isn't named in UTF-8, which safetensors needs.") from error
