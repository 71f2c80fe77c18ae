"""Which compilers get the Gluon kernels: the known ones, and others after a gate on this machine.

The gate runs in a process of its own. So it can start in the middle of a graph capture or of
precompiling, and a kernel that crashes or hangs doesn't take the run with it.
"""

import functools
import hashlib
import logging
import os
import signal
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
import triton
from filelock import FileLock
from torch import Tensor

from orthotrain_triton.launching import capability, suits_tma

log = logging.getLogger("orthotrain.triton")  # so that it reaches the run's own log

# The releases of Triton and of its assembler with which the kernels have passed all the gates on a
# card. torch.compile can switch Triton 3.6 to an assembler that PyTorch ships.
KNOWN = ("3.6.0", "12.8"), ("3.6.0", "13.0"), ("3.9.0", "13.4")
PASSED = "passed"
# How the gate's process ends when the fault isn't the kernels'. No verdict is kept then.
INTERRUPTED = os.EX_TEMPFAIL, -signal.SIGINT, -signal.SIGTERM, -signal.SIGKILL, -signal.SIGHUP

_forced: bool | None = None  # not a context variable, since backward runs in another thread


def suits_gluon(op: str, *tensors: Tensor) -> bool:
    """Whether the op's Gluon kernels can take these tensors, under this compiler."""
    first = tensors[0]
    if not all(x.itemsize == 2 and suits_tma(x) for x in tensors) or capability(first) != 90:
        return False
    if _forced is not None:
        return _forced
    compiler = triton.__version__, _assembler()
    return compiler in KNOWN or _passes_here(op, first.dtype, first.device, *compiler)


@contextmanager
def forcing_gluon(used: bool) -> Iterator[None]:
    """Use the Gluon kernels, or don't, whatever the compiler."""
    global _forced
    before, _forced = _forced, used
    try:
        yield
    finally:
        _forced = before


def _assembler() -> str:
    """The release of the ptxas for sm_90. Triton ships two, and its releases choose differently."""
    try:
        from triton.backends.nvidia.compiler import get_ptxas

        return str(get_ptxas(90).version)
    except (ImportError, AttributeError, TypeError):  # this is no public part of Triton
        return "unknown"


@functools.cache
def _passes_here(
    op: str, dtype: torch.dtype, device: torch.device, release: str, assembler: str
) -> bool:
    precision = "bf16" if dtype == torch.bfloat16 else "fp16"
    kernels = f"Hopper's own {op} kernels in {precision}"
    compiler = f"Triton {release} with ptxas {assembler}"
    identity = compiler, torch.cuda.get_device_name(device), _sources()
    key = hashlib.sha256(repr(identity).encode()).hexdigest()[:16]
    path = Path(triton.knobs.cache.dir, "orthotrain", f"{op}-{precision}-{key}.txt")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_suffix(".lock")):  # one process gates, and the others wait for it
            if not (path.exists() and path.stat().st_size):
                log.info("Gating %s, once for %s on this machine.", kernels, compiler)
                path.write_text(_gate(op, precision, device), encoding="utf-8")
            verdict = path.read_text(encoding="utf-8", errors="replace")
        advice = f"Delete {path} to gate them again."
    except (OSError, NotImplementedError) as error:  # the second is a file system without locks
        verdict, advice = f"they couldn't be gated ({error})", "The next run tries again."
    if verdict != PASSED:
        log.warning(
            "Slower kernels replace %s under %s: %s. %s", kernels, compiler, verdict, advice
        )
    return verdict == PASSED


def _sources() -> list[bytes]:
    """The whole plugin, since the kernels call functions from all over it."""
    return [path.read_bytes() for path in sorted(Path(__file__).parents[1].rglob("*.py"))]


def _gate(op: str, precision: str, device: torch.device) -> str:
    """PASSED, or why not. Raises `OSError` if the gate couldn't come to a verdict."""
    done = subprocess.run(
        [sys.executable, "-P", "-m", "orthotrain_triton.hopper.gate", op, precision, str(device)],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},  # so it finds this Triton
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
    )
    if done.returncode == 0:
        return PASSED
    if done.returncode < 0:
        why = f"their gate's process ended with {signal.Signals(-done.returncode).name}"
    else:
        why = (done.stdout.strip() or done.stderr.strip()).rpartition("\n")[2].rstrip(".")
    if done.returncode in INTERRUPTED:
        raise ChildProcessError(why)
    return why
