"""Makes a kernel's memory faults show every time, whatever the heap happens to hold."""

import importlib
import itertools
import math
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from orthotrain.errors import Declined
from orthotrain.gates.engine.checks import Mismatch
from orthotrain.measures import shape_and_dtype

BAND = 4096  # bytes on each side; a multiple of any alignment that an allocator gives
# Repeated, the first byte is NaN in every float type. The others are huge, which shows where NaN
# doesn't, as in a maximum.
NAN, HUGE = 0xFF, 0x7B
# Running past both an input and an output copies one band to the other, so the bands differ.
OTHER_BANDS = 0x7A, 0x79, 0x78
UNSET = {"empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"}
SET = {"clone", "_to_copy"} | {
    form.format(name) for name in ("zeros", "ones", "full") for form in ("{}", "{}_like", "new_{}")
}


class Guard(TorchDispatchMode):
    """Puts each new tensor between two bands of known bytes, and poisons it if it is unset."""

    supports_higher_order_operators = True

    def __init__(self, device: torch.device, poison: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.device, self.poison = device, poison
        self._fills: Iterator[int] = itertools.repeat(poison)
        self._blocks: list[tuple[Tensor, int, str]] = []  # with its bands' byte, and what it holds

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # otherwise torch.compile would fall back to eager, and go unchecked

    def begin_call(self) -> None:
        """Say that the arguments have been made, and that later tensors are the kernel's."""
        self._fills = itertools.cycle(OTHER_BANDS)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not isinstance(func, torch._ops.OpOverload):
            return func(*args, **kwargs)
        if func.namespace != "aten" and args and type(args[0]) in (Tensor, torch.nn.Parameter):
            with self:  # a custom operator allocates its outputs inside
                backend = getattr(torch.DispatchKey, args[0].device.type.upper())
                return func.redispatch(torch.DispatchKeySet(backend), *args, **kwargs)
        name = func.overloadpacket.__name__
        if name == "resize_" and not args[0].untyped_storage().resizable():
            x = args[0]
            x.set_(x.untyped_storage().clone(), x.storage_offset(), x.shape, x.stride())
        result = func(*args, **kwargs)
        if (name in UNSET or name in SET) and "out" not in kwargs and self._can_hold(result):
            return self._banded(result, is_set=name in SET)
        return result

    def _can_hold(self, x: Any) -> bool:
        is_plain = type(x) is Tensor and x.layout == torch.strided and not x.is_quantized
        return is_plain and x.device.type == self.device.type and x.numel() > 0

    def _banded(self, x: Tensor, *, is_set: bool) -> Tensor:
        size, fill = x.untyped_storage().nbytes(), next(self._fills)
        block = torch.full((size + 2 * BAND,), fill, dtype=torch.uint8, device=x.device)
        storage: Any = block.untyped_storage()[BAND : BAND + size]  # so the offset stays 0
        if is_set:
            storage.copy_(x.untyped_storage())
        else:
            storage.fill_(self.poison)
        self._blocks.append((block, fill, shape_and_dtype(x)))
        return x.new_empty(0).set_(storage, x.storage_offset(), x.shape, x.stride())

    def require_intact(self) -> None:
        if not self._blocks:
            return
        ends = [end for block, *_ in self._blocks for end in (block[:BAND], block[-BAND:])]
        bands = torch.stack([end.to(self.device) for end in ends]).cpu().numpy()
        fills = np.repeat(np.array([fill for _, fill, _ in self._blocks], np.uint8), 2)
        counts = (bands != fills[:, None]).sum(1)
        for index in counts.nonzero()[0]:
            side, what = ("before", "past")[index % 2], self._blocks[index // 2][2]
            raise Mismatch(f"it wrote {counts[index]} bytes {side} a tensor of {what}")


@contextmanager
def guarding(
    device: torch.device, poison: int = NAN, most_programs: float = math.inf
) -> Iterator[Guard]:
    """Raises `Mismatch` at the end if memory outside a tensor was written, or read by Triton.

    Triton's interpreter declines a launch of more than `most_programs`, which would take long.
    """
    guard, faults = Guard(device, poison), list[str]()
    try:
        with _checking_the_interpreter(device, _Launch(faults, most_programs)), guard:
            yield guard
    except Exception:  # Triton wraps our error in its own
        if not faults:
            raise
    if faults:
        raise Mismatch(faults[0])
    guard.require_intact()


@contextmanager
def _checking_the_interpreter(device: torch.device, launch: "_Launch") -> Iterator[None]:
    """Stop a Triton kernel on a CPU before it touches memory outside the tensors it was given."""
    if device.type != "cpu" or "triton" not in sys.modules:
        yield
        return
    triton: Any = importlib.import_module("triton.runtime.interpreter")

    def noting(owner: Any, name: str, note: Callable[..., None]) -> Any:
        original = getattr(owner, name)

        def call(*args: Any, **kwargs: Any) -> Any:
            note(*args, **kwargs)
            return original(*args, **kwargs)

        return mock.patch.object(owner, name, call)

    native, builder = triton._interpreter, triton.InterpreterBuilder
    notes: list[tuple[Any, str, Callable[..., None]]] = [
        (triton.GridExecutor, "__call__", launch.begin),
        (builder, "set_grid_dim", launch.limit),
        (builder, "create_int_to_ptr", launch.leaves_its_arguments),
        (native, "load", lambda at, mask, *_: launch.access("loads", at, mask)),
        (native, "store", lambda at, _, mask: launch.access("stores", at, mask)),
        (native, "atomic_rmw", lambda _, at, x, mask, *__: launch.access("stores", at, mask)),
        (native, "atomic_cas", lambda at, *_: launch.access("stores", at, True)),
    ]
    with ExitStack() as stack:
        for owner, name, note in notes:
            stack.enter_context(noting(owner, name, note))
        yield


class _Launch:
    """The memory that the running Triton kernel may touch."""

    def __init__(self, faults: list[str], most_programs: float) -> None:
        self.faults, self.most_programs, self.kernel = faults, most_programs, ""
        self.spans: list[tuple[int, int, int, str]] = []  # start, end, element size and name

    def begin(self, executor: Any, /, *args: Any, **kwargs: Any) -> None:
        self.kernel, self.spans = executor.fn.__name__, []
        for name, value in [*zip(executor.arg_names, args, strict=False), *kwargs.items()]:
            for x in tree_leaves(value):
                while not isinstance(x, Tensor) and getattr(x, "base", None) is not None:
                    x = x.base  # a descriptor, or a tensor that is read as another type
                if isinstance(x, Tensor):
                    start, size = x.untyped_storage().data_ptr(), x.untyped_storage().nbytes()
                    self.spans.append((start, start + size, x.itemsize, name))

    def limit(self, builder: object, *grid: int) -> None:
        if math.prod(grid) > self.most_programs:
            raise Declined("it is slow in Triton's interpreter, so it runs only at gate.level=full")

    def leaves_its_arguments(self, *_: object) -> None:
        """It makes pointers from integers, as for a list of tensors, so only the bands can tell."""
        self.spans = []

    def access(self, verb: str, addresses: Any, mask: Any) -> None:
        addresses, mask = np.broadcast_arrays(addresses, mask)
        outside = addresses[mask.astype(bool)].astype(np.int64)
        for start, end, *_ in self.spans:
            outside = outside[(outside < start) | (outside >= end)]
        if self.spans and outside.size:
            at = int(outside.max())
            start, end, size, name = min(self.spans, key=lambda x: max(x[0] - at, at - x[1]))
            place = (
                f"{(at - end) // size + 1} past" if at >= end else f"{(start - at) // size} before"
            )
            self.faults.append(f"{self.kernel} {verb} outside its tensors: {place} {name}")
            raise Mismatch(self.faults[-1])
