"""Whether this machine has what Triton needs. Triton itself would find out only at step 1."""

import functools
import importlib.util
import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path
from typing import Any

import torch

from orthotrain import Request


def cannot_launch(request: Request) -> str | None:
    """Why no Triton kernel can serve the request, or None."""
    if "triton" not in sys.modules and importlib.util.find_spec("triton") is None:
        return "Triton isn't installed"
    if request.device.type == "cpu":
        is_bf16 = request.dtype == torch.bfloat16
        return "Triton's interpreter computes wrongly in bf16" if is_bf16 else None
    if not torch.cuda.is_available():
        return "there is no GPU here"
    if torch.version.hip:  # ROCm presents itself as CUDA, and even reports a compute capability
        return "its kernels are written for NVIDIA's GPUs, and this is PyTorch for AMD's ROCm"
    if torch.cuda.get_device_capability(request.device) < (8, 0):
        return "it needs a GPU of compute capability 8.0 or later"
    return _cannot_build_launchers() or _cannot_cache()


def lacks_fp8(request: Request) -> str | None:
    if request.device.type == "cuda" and torch.cuda.get_device_capability(request.device) < (8, 9):
        return "it needs a GPU with FP8 products, of compute capability 8.9 or later"
    return None


@functools.cache
def mend_interpreter() -> None:
    """Mend two faults of Triton's interpreter, for anyone's kernel.

    Rounding to FP8, it loses the carry into the exponent. And for a loop to a bound that is an
    argument, 3.6 calls `int` on an array of one element, which NumPy refuses from 2.4 on.
    """
    if importlib.util.find_spec("triton") is None:
        return
    import triton
    from triton.runtime import interpreter

    convert = interpreter._convert_float
    narrow = {"fp8e4nv": torch.float8_e4m3fn, "fp8e5": torch.float8_e5m2}

    def with_carry(values: Any, source: Any, target: Any, rounding: Any) -> Any:
        if source.name != "fp32" or target.name not in narrow or "RTZ" in str(rounding):
            return convert(values, source, target, rounding)
        dtype = narrow[target.name]
        saturated = torch.tensor(values).clamp(torch.finfo(dtype).min, torch.finfo(dtype).max)
        return saturated.to(dtype).view(torch.uint8).numpy()

    interpreter._convert_float = with_carry
    if triton.__version__.startswith("3.6."):
        patch_tensor = interpreter._patch_lang_tensor

        def with_index(tensor: type, scope: Any) -> None:
            patch_tensor(tensor, scope)
            scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

        interpreter._patch_lang_tensor = with_index


def _cannot_build_launchers() -> str | None:
    """Triton starts its kernels from a small C extension, which it compiles on first use."""
    compiler = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")
    if compiler is None:
        return "Triton needs a C compiler, and neither gcc nor clang is on PATH"
    scheme = sysconfig.get_default_scheme().replace("posix_local", "posix_prefix")  # as on Debian
    header = Path(sysconfig.get_paths(scheme=scheme)["include"], "Python.h")
    if not header.is_file():
        return f"Triton needs {header}, which comes with a package such as python3-dev"
    return _cannot_compile(compiler, header)


@functools.cache
def _cannot_compile(compiler: str, header: Path) -> str | None:
    command = [compiler, "-E", f"-I{header.parent}", "-x", "c", str(header), "-o", os.devnull]
    try:
        done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    except OSError as error:
        return f"Triton needs a C compiler, and {compiler} can't be run ({error.strerror})"
    if done.returncode == 0:
        return None
    cause = next((line for line in done.stderr.splitlines() if "error" in line), "it says no more")
    return f"Triton needs a C compiler, and {compiler} fails on Python.h ({cause})"


def _cannot_cache() -> str | None:
    home = os.environ.get("TRITON_HOME") or "~"
    folder = os.environ.get("TRITON_CACHE_DIR") or f"{home}/.triton/cache"
    path = Path(os.path.expanduser(folder)).absolute()  # noqa: PTH111 (pathlib's raises)
    nearest = next(one for one in (path, *path.parents) if os.access(one, os.F_OK))
    if nearest.is_dir() and os.access(nearest, os.W_OK):
        return None
    return f"Triton can't write its cache in {folder} (set data.cache_dir or TRITON_CACHE_DIR)"
