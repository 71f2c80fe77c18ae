"""Compiles dropout.cu on first use, into a cache that is safe under parallel jobs."""

import ctypes
import functools
import hashlib
import os
import shutil
import subprocess
from pathlib import Path

from orthotrain import UsageError, cached_library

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
    try:
        return cached_library(f"cuda/dropout-{digest}", functools.partial(_compile, flags))
    except (OSError, UsageError) as error:
        raise BuildError(f"its kernel can't be built or loaded: {error}") from error


def _compile(flags: list[str], path: Path) -> None:
    home = os.environ.get("CUDA_HOME")
    nvcc = shutil.which("nvcc", path=f"{home}/bin" if home else None)
    if nvcc is None:
        where = f"in CUDA_HOME={home}" if home else "on PATH, and CUDA_HOME is unset"
        raise BuildError(f"it needs the CUDA toolkit, but nvcc isn't {where}")
    command = [nvcc, *flags, f"-I{INCLUDE}", str(SOURCE), "-o", str(path)]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise BuildError(f"nvcc failed: {(done.stderr or done.stdout).strip()}")
