"""Captures a function as one CUDA graph, which removes the cost of launching its kernels."""

import logging
import warnings
from collections.abc import Callable
from typing import Generic, TypeVar

import torch

from orthotrain.errors import Declined
from orthotrain.registry import Ops

log = logging.getLogger(__name__)
Result = TypeVar("Result")

WARM_UP_CALLS = 2  # the first compiles kernels and makes state; the second is like any later one


def wants_graphs(setting: bool | str, ops: Ops, obstacle: str | None = None) -> bool:
    """Whether to capture, given `trainer.cuda_graphs`. `obstacle` is a reason why we can't."""
    if setting is False:
        return False
    if ops.device.type != "cuda":
        if setting is True:
            _give_up("the run is not on a GPU", required=True)
        return False
    for one in ops.implementations.values():
        if not one.capturable:
            obstacle = f"ops.{one.op}={one.name} can't be captured"
    if obstacle:
        _give_up(obstacle, required=setting is True)
    return not obstacle


def _give_up(reason: str, *, required: bool) -> None:
    if required:
        raise Declined(
            f"trainer.cuda_graphs=true can't run: {reason}.\nUse trainer.cuda_graphs=false."
        )
    log.warning("CUDA graphs are off: %s.", reason)


class Graphed(Generic[Result]):
    """Calls `function` as it is at first, and from then on replays its kernels.

    Every call does the function's work once. The function must read its inputs from tensors that
    the caller overwrites in place, and each replay overwrites the tensors that it returned.
    """

    def __init__(
        self, function: Callable[[], Result], device: torch.device, *, required: bool = True
    ) -> None:
        self.function, self.device, self.required = function, device, required
        self.enabled = True  # until the function turns out to wait for the device
        self._calls = 0
        self._stream = torch.cuda.Stream(device)
        self._graph: torch.cuda.CUDAGraph | None = None

    def __call__(self) -> Result:
        self._calls += 1
        if not self.enabled:
            return self.function()
        with torch.cuda.device(self.device):
            if self._calls <= WARM_UP_CALLS:
                return self._warm_up(watch=self._calls == WARM_UP_CALLS)
            if self._graph is None:
                self._graph = torch.cuda.CUDAGraph()
                with torch.cuda.graph(
                    self._graph, stream=self._stream, capture_error_mode="thread_local"
                ):
                    self._result = self.function()
            self._graph.replay()
        return self._result

    def _warm_up(self, *, watch: bool) -> Result:
        """Run on the stream that will capture, and watch for what would break the capture."""
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            result = self._watched() if watch else self.function()
        torch.cuda.current_stream().wait_stream(self._stream)
        return result

    def _watched(self) -> Result:
        mode = torch.cuda.get_sync_debug_mode()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                result = self.function()
            finally:
                torch.cuda.set_sync_debug_mode(mode)
        for warning in caught:
            if "called a synchronizing" in str(warning.message):
                self.enabled = False
                place = f"{warning.filename}:{warning.lineno}"
                _give_up(f"{place} waits for the device", required=self.required)
                break
        return result
