"""Compiles dropout.cu on first use, into a cache that is safe under parallel jobs."""

import ctypes
import functools
import hashlib
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

SOURCE = Path(__file__).with_name("dropout.cu")
INCLUDE = Path(__file__).with_name("include")


class BuildError(RuntimeError):
    """Why there is no library, in words that can follow "can't run here:"."""


@functools.cache
def library(capability: tuple[int, int]) -> ctypes.CDLL:
    """The kernel for GPUs of this compute capability."""
    flags = [
        "-shared",
        "-Xcompiler=-fPIC",
        "-O3",
        "-std=c++17",
        "-arch=sm_{}{}".format(*capability),
    ]
    recipe = b"".join(path.read_bytes() for path in (SOURCE, *sorted(INCLUDE.glob("*.h"))))
    digest = hashlib.sha256(recipe + " ".join(flags).encode()).hexdigest()[:16]
    home = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    cache = Path(os.environ.get("ORTHOTRAIN_CACHE") or f"{home}/orthotrain").expanduser()
    path = cache / "cuda" / f"dropout-{digest}.so"
    try:
        if not path.exists():
            _compile(flags, path)
        return ctypes.CDLL(str(path))
    except OSError as error:
        raise BuildError(f"its kernel can't be built or loaded: {error}") from error


def _compile(flags: list[str], path: Path) -> None:
    home = os.environ.get("CUDA_HOME")
    nvcc = shutil.which("nvcc", path=f"{home}/bin" if home else None)
    if nvcc is None:
        where = f"in CUDA_HOME={home}" if home else "on PATH, and CUDA_HOME is unset"
        raise BuildError(f"it needs the CUDA toolkit, but nvcc isn't {where}")
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        draft = Path(folder, path.name)
        command = [nvcc, *flags, f"-I{INCLUDE}", str(SOURCE), "-o", str(draft)]
        done = subprocess.run(command, capture_output=True, text=True, errors="replace")
        if done.returncode:
            raise BuildError(f"nvcc failed: {(done.stderr or done.stdout).strip()}")
        draft.replace(path)
