"""Compiles the C files into the cache folder, once for each source and kind of processor."""

import ctypes
import functools
import hashlib
import platform
import shutil
import subprocess
from pathlib import Path

import torch

from orthotrain import UsageError, cached_library

_SOURCES = Path(__file__).parent
# The two -fno flags let selects and square roots vectorise. Neither changes a value.
_FLAGS = "-O2 -shared -fPIC -fopenmp -ffp-contract=fast -fno-trapping-math -fno-math-errno"
_VECTOR_FLAGS = {
    "AVX2": "-mavx2 -mfma",
    "AVX512": "-mavx512f -mavx512dq -mavx512vl -mavx512bw -mfma -mprefer-vector-width=512",
}


@functools.cache
def library() -> ctypes.CDLL | str:
    """The library of kernels, or a string that says why it can't be built."""
    vector_flags = _VECTOR_FLAGS.get(torch.backends.cpu.get_cpu_capability(), "")
    flags = f"{_FLAGS} {vector_flags}".split()
    try:
        sources = [path.read_bytes() for path in sorted(_SOURCES.glob("*.[ch]"))]
        recipe = sources, flags, platform.system(), platform.machine(), platform.libc_ver()
        name = f"cpu/{hashlib.sha256(repr(recipe).encode()).hexdigest()[:16]}"
        return cached_library(name, functools.partial(_compile, flags))
    except subprocess.CalledProcessError as error:
        lines = error.stderr.strip().splitlines() or [f"exit status {error.returncode}"]
        return f"`cc` couldn't build it ({next((x for x in lines if 'error' in x), lines[-1])})"
    except (OSError, UsageError) as error:
        return f"its library couldn't be built or loaded ({error})"


def _compile(flags: list[str], path: Path) -> None:
    if shutil.which("cc") is None:
        raise FileNotFoundError("it needs a C compiler with OpenMP, and there is no `cc` on PATH")
    command = ["cc", *flags, *map(str, sorted(_SOURCES.glob("*.c"))), "-lm", "-o", str(path)]
    subprocess.run(command, check=True, capture_output=True, text=True, errors="replace")
