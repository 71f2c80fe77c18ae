"""Time, memory, and the device's ceilings on memory bandwidth and on FLOP/s."""

import itertools
import math
import os
import re
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch.profiler import ProfilerActivity, profile

from orthotrain import Declined, Graphed

FEWEST_SAMPLES, MOST_SAMPLES = 3, 9
OUT_OF_MEMORY = "it doesn't fit in memory"
# As PyTorch and its libraries say it, and as a session does that foresees it.
_EXHAUSTED = "out of memory|can't allocate memory|ALLOC_FAILED|can't fit: it needs"


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def median_ms(function: Callable[[], object], device: torch.device, seconds: float) -> float:
    """A call's time: the median over runs of back-to-back calls, which last `seconds` in all."""

    def sample(calls: int) -> float:
        synchronize(device)
        start = time.perf_counter()
        for _ in range(calls):
            function()
        synchronize(device)
        return (time.perf_counter() - start) / calls

    affordable = seconds / sample(1)
    samples = int(min(max(affordable, FEWEST_SAMPLES), MOST_SAMPLES))
    calls = max(1, math.ceil(affordable / samples))
    return 1000 * statistics.median(sample(calls) for _ in range(samples))


def median_ms_in_turns(
    function: Callable[[], object],
    device: torch.device,
    seconds: float,
    wait_for_turn: Callable[[], None],
) -> float:
    """Time in short turns, so that a shared CPU's drifting speed affects all contenders alike."""
    turns, times, spent = 1 if device.type == "cuda" else MOST_SAMPLES, [], 0.0
    while True:
        start = time.perf_counter()
        times.append(median_ms(function, device, seconds / turns))
        spent += time.perf_counter() - start
        if len(times) == turns or spent >= seconds:
            return statistics.median(times)
        wait_for_turn()


def replayable(function: Callable[[], object], device: torch.device) -> Callable[[], object] | None:
    """`function` as a captured CUDA graph, or None where it can't be one.

    Timed without a graph, anything under a millisecond measures the host.
    """
    if device.type != "cuda":
        return None
    graphed = Graphed(function, device)
    try:
        while not graphed.is_captured:
            graphed()
    except Declined:  # it waits for the device
        return None
    return graphed


def memory_of(function: Callable[[], object], device: torch.device) -> tuple[int, int]:
    """Bytes of tensors that a call adds: at its peak, and still held by what it returns."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_stats(device)["requested_bytes.all.current"]
        _held = function()
        after = torch.cuda.memory_stats(device)
        peak, now = after["requested_bytes.all.peak"], after["requested_bytes.all.current"]
        return peak - before, now - before
    with _quietly(), profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiled:
        _held = function()
    assert profiled.profiler is not None
    events = [e for e in profiled.profiler.kineto_results.events() if e.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    levels = list(itertools.accumulate((event.nbytes() for event in events), initial=0))
    return max(levels), levels[-1]


@contextmanager
def _quietly() -> Iterator[None]:
    """The profiler announces itself from C++, past Python's own streams."""
    stderr, null = os.dup(2), os.open(os.devnull, os.O_WRONLY)
    os.dup2(null, 2)
    try:
        yield
    finally:
        os.dup2(stderr, 2)
        os.close(stderr)
        os.close(null)


def describe_error(error: BaseException) -> str:
    """Why a contender has no time, in a line."""
    exhausted = re.search(_EXHAUSTED, str(error))
    if exhausted or isinstance(error, MemoryError):
        return OUT_OF_MEMORY
    why = error.reason if isinstance(error, Declined) else f"{type(error).__name__}: {error}"
    return why.strip().partition("\n")[0]


@dataclass(frozen=True)
class Ceilings:
    """The most that this device was seen to do, in the benchmark's dtype."""

    bytes_per_second: float  # read and written by a copy
    flops_per_second: float  # of a square matrix product

    @classmethod
    def measure(cls, device: torch.device, dtype: torch.dtype) -> "Ceilings":
        elements, side = (1 << 28, 8192) if device.type == "cuda" else (1 << 24, 1024)
        source = torch.randn(elements, device=device, dtype=dtype)
        copy = torch.empty_like(source)
        a, b, product = source[: 3 * side**2].view(3, side, side)

        def seconds(work: Callable[[], object]) -> float:
            work()
            return median_ms(work, device, 0.1) / 1000

        return cls(
            bytes_per_second=2 * source.nbytes / seconds(lambda: copy.copy_(source)),
            flops_per_second=2 * side**3 / seconds(lambda: torch.mm(a, b, out=product)),
        )

    def least_ms(self, flops: float, bytes_moved: float) -> float:
        return 1000 * max(flops / self.flops_per_second, bytes_moved / self.bytes_per_second)
