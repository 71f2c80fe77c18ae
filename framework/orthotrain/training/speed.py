"""How fast a run goes, how near that is to what its cards can do, and its profile."""

import logging
from collections.abc import Callable
from time import perf_counter
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile, record_function

from orthotrain.model import flops_per_token
from orthotrain.runs.run import Run
from orthotrain.system.graphs import WARM_UP_CALLS
from orthotrain.system.world import World
from orthotrain.training.memory import peak_memory, reset_peak_memory

log = logging.getLogger(__name__)

WARM_UP_STEPS = WARM_UP_CALLS + 1  # steps that compile kernels and capture the CUDA graph
PROFILED_STEPS = 3
TRACE = "profile.trace.json"

# Dense 16-bit matrix throughput in TFLOP/s with fp32 sums, by the name that the driver gives.
_PEAKS = {
    "NVIDIA A100 80GB PCIe": 312,
    "NVIDIA A100-PCIE-40GB": 312,
    "NVIDIA A100-SXM4-40GB": 312,
    "NVIDIA A100-SXM4-80GB": 312,
    "NVIDIA H100 80GB HBM3": 989,
    "NVIDIA H100 NVL": 835,
    "NVIDIA H100 PCIe": 756,
    "NVIDIA H200": 989,
    "NVIDIA H200 NVL": 835,
    "NVIDIA B200": 2250,
    "NVIDIA GB200": 2500,
    "NVIDIA A10": 125,
    "NVIDIA A30": 165,
    "NVIDIA A40": 149.7,
    "NVIDIA L4": 121,
    "NVIDIA L40": 181,
    "NVIDIA L40S": 362,
    "NVIDIA RTX A5000": 111.1,
    "NVIDIA RTX A6000": 154.8,
    "NVIDIA RTX 6000 Ada Generation": 364.2,
    "NVIDIA GeForce RTX 3080": 59.5,
    "NVIDIA GeForce RTX 3090": 71,
    "NVIDIA GeForce RTX 3090 Ti": 80,
    "NVIDIA GeForce RTX 4070": 58.3,
    "NVIDIA GeForce RTX 4080": 97.5,
    "NVIDIA GeForce RTX 4090": 165.2,
    "NVIDIA GeForce RTX 5080": 112.6,
    "NVIDIA GeForce RTX 5090": 209.5,
    "Tesla T4": 65,
}


def peak_flops(device: torch.device, dtype: torch.dtype) -> float | None:
    """None for a card that we don't know, since another card's peak would mislead."""
    if device.type != "cuda" or dtype not in (torch.bfloat16, torch.float16):
        return None
    peak = _PEAKS.get(torch.cuda.get_device_name(device))
    return peak and peak * 1e12


def named_range(op: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """An op's function, with a range around each call for the profiler to show."""

    def call(*args: Any, **kwargs: Any) -> Any:
        with record_function(f"ops.{op}"):
            return function(*args, **kwargs)

    return call


class Speed:
    """Times the stretches between points at which the device has caught up with the host.

    The run's speed leaves out the steps that warm up, and those that `trainer.profile` records.
    """

    def __init__(self, run: Run, world: World) -> None:
        self.run, self.world = run, world
        trainer, ops = run.config.trainer, run.ops
        warm_step = run.step + WARM_UP_STEPS + PROFILED_STEPS * trainer.profile
        self._warm_step = min(warm_step, trainer.steps)
        self._first_profiled = max(self._warm_step - PROFILED_STEPS, run.step) + 1
        self._profile: profile | None = None
        peak = peak_flops(ops.device, ops.dtype)
        self._peak_speed = peak and peak * world.size / flops_per_token(run.model, run.config.model)
        self._tokens, self._seconds = 0, 0.0  # after warm-up
        reset_peak_memory(ops.device)
        self.restart()

    def is_warm_at(self, step: int) -> bool:
        return step == self._warm_step

    def before(self, step: int) -> None:
        if self.run.config.trainer.profile and step == self._first_profiled and not self.world.rank:
            on_gpu = [ProfilerActivity.CUDA] * (self.run.ops.device.type == "cuda")
            self._profile = profile(activities=[ProfilerActivity.CPU, *on_gpu], acc_events=True)
            self._profile.start()

    def restart(self) -> None:
        """Leave out the time since the last lap."""
        self._lap = self.run.step, self.run.result.tokens_seen, perf_counter()

    def lap(self) -> dict[str, float]:
        """Put the speed and the peak memory in the run's result, and give the last stretch's."""
        (step, seen, began), result = self._lap, self.run.result
        tokens, seconds = result.tokens_seen - seen, perf_counter() - began
        if step >= self._warm_step:
            self._tokens += tokens
            self._seconds += seconds
        speed = tokens / seconds
        result.tokens_per_second = steady = self._tokens / self._seconds if self._tokens else speed
        result.utilisation = self._peak_speed and steady / self._peak_speed
        result.peak_memory_bytes = used = self.world.largest(peak_memory(self.run.ops.device))
        if self.is_warm_at(self.run.step):
            self.finish()
        self.restart()
        figures = {"perf/tokens_per_second": speed, "perf/peak_memory_gib": used / 2**30}
        return figures | (
            {"perf/utilisation": speed / self._peak_speed} if self._peak_speed else {}
        )

    def finish(self) -> None:
        """Write the profiler's trace, if it is recording."""
        if self._profile:
            self._profile.stop()
            self._profile.export_chrome_trace(str(self.run.folder / TRACE))
            self._profile = None
            log.info("Wrote %s, which https://ui.perfetto.dev opens.", self.run.folder / TRACE)
