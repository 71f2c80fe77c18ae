"""Captures a function as one CUDA graph, which removes the cost of launching its kernels."""

import gc
import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Generic, TypeVar
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn

from orthotrain.errors import Declined
from orthotrain.system.generators import GeneratorState
from orthotrain.system.sharding import local

log = logging.getLogger(__name__)
Value = TypeVar("Value")

WARM_UP_CALLS = 2  # the first compiles kernels and makes state; the second is like any later one
# Graphs that are captured on one stream share cuBLAS's workspace, so each has a stream of its own.
# PyTorch has only 32, so the first graph takes the caller's.
_stream_owners = WeakValueDictionary[torch.cuda.Stream, object]()


def refuse_or_warn(reason: str, *, required: bool) -> None:
    if required:
        raise Declined(
            f"trainer.cuda_graphs=true can't run: {reason}.\nUse trainer.cuda_graphs=false."
        )
    log.warning("CUDA graphs are off: %s.", reason)


def python_state(model: nn.Module, *others: object) -> list[object]:
    """What a capture would fix: the attributes of each module and of `others`, and addresses."""
    attributes = [x for owner in (*model.modules(), *others) for x in vars(owner).values()]
    plain: list[object] = [x for x in attributes if isinstance(x, int | float | str)]
    plain += [x.data_ptr() for x in attributes if isinstance(x, Tensor) and not x.is_sparse]
    return plain + [
        (x.requires_grad, local(x).data_ptr()) for x in (*model.parameters(), *model.buffers())
    ]


@contextmanager
def _gc_disabled() -> Iterator[None]:
    """The collector might free an earlier run's graph, which would break a capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class Graphed(Generic[Value]):
    """Calls `function` eagerly to warm up, then captures it, and from then on replays it.

    Every call does the function's work once. The function must read its inputs from tensors that
    the caller overwrites in place, and each replay overwrites the tensors that it returned.
    `recomputes` says that its backward runs parts of its forward again.
    """

    def __init__(
        self,
        function: Callable[[], Value],
        device: torch.device,
        *,
        required: bool = True,
        recomputes: bool = False,
        warm_up_calls: int = WARM_UP_CALLS,
    ) -> None:
        self.function, self.device, self.required = function, device, required
        self.recomputes, self.warm_up_calls = recomputes, warm_up_calls
        self.enabled = True  # until the function turns out to do what a graph can't hold
        self._calls = 0
        own = torch.cuda.current_stream(device)
        is_free = own != torch.cuda.default_stream(device) and own not in _stream_owners
        self._stream = own if is_free else torch.cuda.Stream(device)
        _stream_owners[self._stream] = self
        self._graph: torch.cuda.CUDAGraph | None = None
        self._state: object = None
        self._changes = 0  # of that state, in a row

    def __call__(self) -> Value:
        self._calls += 1
        if not self.enabled:
            return self.function()
        with torch.cuda.device(self.device):
            if self._calls <= self.warm_up_calls:
                return self._warm_up(watch=self._calls == self.warm_up_calls)
            if self._graph is None:
                self._graph = torch.cuda.CUDAGraph()
                capture = torch.cuda.graph(
                    self._graph, stream=self._stream, capture_error_mode="thread_local"
                )
                with _gc_disabled(), capture:
                    self._result = self.function()
            self._graph.replay()
        return self._result

    def make_room(self) -> None:
        """Free the graph if less GPU memory is free than is in use, so that an eager step fits.

        The next call then captures the graph again.
        """
        free, _ = torch.cuda.mem_get_info(self.device)
        if self._graph is not None and free < torch.cuda.memory_reserved(self.device):
            self._free()

    @property
    def is_captured(self) -> bool:
        return self._graph is not None

    def depends_on(self, state: object) -> None:
        """Start over whenever `state` differs from the last, since a replay would miss that."""
        self._changes = self._changes + 1 if state != self._state else 0
        if self._changes:
            self._state = state
            self.start_over()
        if self._changes > WARM_UP_CALLS + 1:
            self.enabled = False
            reason = "an attribute of the model or the objective is replaced at every step"
            refuse_or_warn(reason, required=self.required)

    def start_over(self) -> None:
        """Warm up and capture again. A function whose inputs keep changing is never captured."""
        self._calls = 0
        if self._graph is not None:
            self._free()

    def _free(self) -> None:
        torch.cuda.synchronize(self.device)
        self._graph = None
        del self._result
        torch.cuda.empty_cache()

    @contextmanager
    def on_own_stream(self) -> Iterator[None]:
        self._stream.wait_stream(torch.cuda.current_stream(self.device))
        try:
            with torch.cuda.stream(self._stream):
                yield
        finally:  # even after an error, or the caller might reuse memory that is still being read
            torch.cuda.current_stream(self.device).wait_stream(self._stream)

    def _warm_up(self, *, watch: bool) -> Value:
        """Run on the stream that will capture, and watch for what would break the capture."""
        with self.on_own_stream():
            return self._call_and_check_capturable() if watch else self.function()

    def _call_and_check_capturable(self) -> Value:
        mode = torch.cuda.get_sync_debug_mode()
        before, retries = GeneratorState(self.device), self._retries()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                result = self.function()
            finally:
                torch.cuda.set_sync_debug_mode(mode)
        waits = [one for one in caught if "called a synchronizing" in str(one.message)]
        obstacles = [f"{one.filename}:{one.lineno} waits for the device" for one in waits]
        drew = before.drawn_since()
        # A capture can't rewind the generator, so backward would draw another mask.
        if self.recomputes and drew:
            obstacles.append("ops.recompute must repeat what the model draws from a generator")
        for host in (name for name in drew if name != "GPU"):
            obstacles.append(f"the model draws from the {host} generator, which a replay would not")
        if not self.required and (self._retries() > retries or not self._has_room()):
            obstacles.append("the step fills the GPU, and a graph needs more memory than a step")
        if obstacles:
            self.enabled = False
            refuse_or_warn(obstacles[0], required=self.required)
        return result

    def _retries(self) -> int:
        """How often the allocator has had to free its cache, which it can't do in a capture."""
        return int(torch.cuda.memory_stats(self.device)["num_alloc_retries"])

    def _has_room(self) -> bool:
        """A graph keeps what a warm-up has cached, gaps and all, and validation needs its own."""
        cuda, device = torch.cuda, self.device
        free, total = cuda.mem_get_info(device)
        allowed = cuda.get_per_process_memory_fraction(device.index) * total
        room = min(free + cuda.memory_reserved(device), allowed) - cuda.memory_allocated(device)
        own = (x for x in cuda.memory_snapshot() if x["stream"] == self._stream.cuda_stream)
        return bool(1.25 * sum(x["total_size"] - x["allocated_size"] for x in own) < room)
