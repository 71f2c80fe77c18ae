"""Launches or precompiles a kernel, and prepares the arguments that several kernels take."""

import functools
import inspect
import threading
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.compiler import CompiledKernel

from orthotrain import DropoutKey

# While this holds a set, a launch only compiles its kernel and adds it. The outputs stay unset.
_rehearsed: ContextVar[set[Any] | None] = ContextVar("_rehearsed", default=None)
# For each kind of call so far: its kernel, that compiled, and the parameters that follow `args`.
_launched: dict[tuple[Any, ...], tuple[Any, CompiledKernel, list[inspect.Parameter]]] = {}
MOST_REMEMBERED = 4096  # each new size is another kind
# Triton 3.6's launchers are C modules that all have one name, and loading one a second time
# overwrites the last that was loaded. So threads that load at once can get each other's.
_loading = threading.Lock()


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
    """Launch on the device of `beside`, which needn't be the current one.

    Triton takes longer to find the compiled kernel for its arguments than to launch it. So a call
    that is like an earlier one goes straight to the kernel which that one got.
    """
    if not all(grid):
        return
    device = beside.get_device()
    if device >= 0 and device != torch.cuda.current_device():
        with torch.cuda.device(device):
            launch(kernel, grid, beside, *args, **options)
        return
    options["enable_fp_fusion"] = True  # Triton 3.9 warns without this, and 3.10 turns it off
    if (kernels := _rehearsed.get()) is not None:
        kernels.add(kernel.run(*args, grid=grid, warmup=True, **options))
        return
    call = id(kernel), device, *options, *_traits((*args, *options.values()))
    if (known := _launched.get(call)) is not None:
        _, compiled, others = known
        compiled[(*grid, 1, 1)](*args, *[options.get(x.name, x.default) for x in others])
        return
    with _loading:
        compiled = kernel.run(*args, grid=grid, warmup=False, **options)
    if isinstance(compiled, CompiledKernel):  # the interpreter compiles nothing
        if len(_launched) >= MOST_REMEMBERED:
            _launched.clear()
        parameters = list(kernel.signature.parameters.values())
        _launched[call] = kernel, compiled, parameters[len(args) :]


def _traits(arguments: tuple[Any, ...]) -> list[Any]:
    """All that a kernel might be compiled for: everything but where in memory the tensors are."""
    traits: list[Any] = []
    for x in arguments:
        kind = type(x)  # since 1, 1.0 and True are equal
        if kind is int or x is None:
            traits.append(x)
        elif isinstance(x, Tensor):
            traits += x.dtype, x.data_ptr() % 256
        elif isinstance(x, tuple):
            traits += kind, len(x), *_traits(x)
        elif hasattr(x, "block_shape"):  # a descriptor for the engine for bulk copies
            traits += (
                kind,
                x.base.dtype,
                tuple(x.block_shape),
                getattr(x, "layout", None),
                x.padding,
            )
        else:
            traits += kind, x
    return traits


def cdiv(x: int, y: int) -> int:
    """This and the next are Triton's functions, which on the host take microseconds."""
    return -(-x // y)


def next_power_of_2(n: int) -> int:
    return 1 << (n - 1).bit_length() if n > 0 else 0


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
                threads.submit(_build_launcher, kernel.future)


def _build_launcher(compiled: Future[Any]) -> None:
    """Put a kernel's launcher in the cache. Triton 3.6 would run gcc at its first launch.

    The launcher itself is thrown away, since it may be another thread's: see `_loading`.
    """
    kernel = compiled.result()
    triton.runtime.driver.active.launcher_cls(kernel.src, kernel.metadata)


def key_arguments(key: DropoutKey | None, p: float, beside: Tensor) -> tuple[Tensor | None, int]:
    """A key as a custom op takes it: its tensor, if there is anything to drop, and its site."""
    return (key.tensor(beside.device), key.site) if key and p > 0 else (None, 0)


def capability(beside: Tensor) -> int | None:
    """The compute capability that Triton compiles for, such as 90. The interpreter has none."""
    if triton.knobs.runtime.interpret:
        return None
    if not beside.is_cuda:  # compiling for a card that isn't here
        return int(triton.runtime.driver.active.get_current_target().arch)
    card = _properties(beside.device)
    return int(10 * card.major + card.minor)


def suits_tma(x: Tensor) -> bool:
    """Whether the engine for bulk copies, on cards that have one, can read and write `x`."""
    *outer, inner = x.stride()
    aligned = x.data_ptr() % 16 == 0 and all(s > 0 and s * x.itemsize % 16 == 0 for s in outer)
    return aligned and inner == 1 and x.numel() > 0


def multiprocessors(device: torch.device) -> int:
    if device.type != "cuda":
        return 1
    return int(_properties(device).multi_processor_count)


def shared_memory(device: torch.device) -> int:
    """The most bytes that one program may use. The interpreter is given an H100's limit."""
    if device.type != "cuda":
        return 227 * 1024
    return int(_properties(device).shared_memory_per_block_optin)


@functools.cache
def _properties(device: torch.device) -> Any:
    return torch.cuda.get_device_properties(device)
