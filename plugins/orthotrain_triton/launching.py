"""Launches or precompiles a kernel, and prepares the arguments that several kernels take."""

from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from orthotrain import DropoutKey

# While this holds a set, a launch only compiles its kernel and adds it. The outputs stay unset.
_rehearsed: ContextVar[set[Any] | None] = ContextVar("_rehearsed", default=None)


class Heads(NamedTuple):
    """A (batch, heads, tokens, dim) tensor and its strides, as one kernel argument."""

    data: Any
    batch: Any
    head: Any
    token: Any
    dim: Any


def heads(x: Tensor) -> Heads:
    return Heads(x, *x.stride())


def empty_heads(like: Tensor) -> Tensor:
    """An empty tensor, stored token by token so that merging its heads copies nothing."""
    _, count, tokens, dim = like.shape
    strides = tokens * count * dim, dim, count * dim, 1
    return like.new_empty_strided(like.shape, strides)


@triton.jit
def from_the_end() -> tl.tensor:
    """This program's number, counted backwards.

    The previous kernel wrote the end of its output last, so that part is still in the L2 cache.
    """
    return tl.num_programs(0) - 1 - tl.program_id(0)


def launch(kernel: Any, grid: tuple[int, ...], beside: Tensor, *args: Any, **options: Any) -> None:
    """Launch on the device of `beside`, which needn't be the current one."""
    if not all(grid):
        return
    kernels = _rehearsed.get()
    options["enable_fp_fusion"] = True  # Triton 3.9 warns without this, and 3.10 turns it off
    with torch.cuda.device_of(beside):
        compiled = kernel.run(*args, grid=grid, warmup=kernels is not None, **options)
    if kernels is not None:
        kernels.add(compiled)


@contextmanager
def compiling_in_threads() -> Iterator[None]:
    """Launches only compile their kernels, side by side. On exit, wait for every kernel.

    Errors are dropped, since a real launch raises them again.
    """
    kernels: set[Any] = set()
    device = torch.cuda.current_device() if torch.cuda.is_available() else -1
    with ThreadPoolExecutor() as threads, triton.AsyncCompileMode(threads, ignore_errors=True):
        if device >= 0:  # the first launch would do these in turn, and each takes a while
            # Hashing Triton's own files is no public part of it, and only saves time here.
            hashed = threads.submit(getattr(triton.runtime.cache, "triton_key", str))
            triton.runtime.driver.active.get_current_target()
            hashed.result()
        token = _rehearsed.set(kernels)
        try:
            yield
        finally:
            _rehearsed.reset(token)
        for kernel in kernels:  # these queue behind every compilation, so none waits for ever
            # Triton clears `future` as the mode ends, so it has to be read before then.
            if isinstance(kernel, triton.FutureKernel) and kernel.future:
                threads.submit(_load, kernel.future, device)


def _load(compiled: Future[Any], device: int) -> None:
    """Build a kernel's launcher now. Triton 3.6 would run the C compiler at its first launch."""
    with torch.cuda.device(device):
        _ = compiled.result().run


def key_arguments(key: DropoutKey | None, p: float, beside: Tensor) -> tuple[Tensor | None, int]:
    """A key as a custom op takes it: its tensor, if there is anything to drop, and its site."""
    return (key.tensor(beside.device), key.site) if key and p > 0 else (None, 0)


def capability(beside: Tensor) -> int | None:
    """The compute capability that Triton compiles for, such as 90. The interpreter has none."""
    if triton.knobs.runtime.interpret:
        return None
    with torch.cuda.device_of(beside):
        return int(triton.runtime.driver.active.get_current_target().arch)


def suits_tma(x: Tensor) -> bool:
    """Whether the engine for bulk copies, on cards that have one, can read and write `x`."""
    *outer, inner = x.stride()
    aligned = x.data_ptr() % 16 == 0 and all(s > 0 and s * x.itemsize % 16 == 0 for s in outer)
    return aligned and inner == 1 and x.numel() > 0


def multiprocessors(device: torch.device) -> int:
    if device.type != "cuda":
        return 1
    return int(torch.cuda.get_device_properties(device).multi_processor_count)


def shared_memory(device: torch.device) -> int:
    """The most bytes that one program may use. The interpreter is given an H100's limit."""
    if device.type != "cuda":
        return 227 * 1024
    properties: Any = torch.cuda.get_device_properties(device)
    return int(properties.shared_memory_per_block_optin)
