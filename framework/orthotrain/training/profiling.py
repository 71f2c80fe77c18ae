"""`trainer.profile`: a profiler trace of a few steps, with a range around each call of an op."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile, record_function

log = logging.getLogger(__name__)

PROFILED_STEPS = 3
TRACE = "profile.trace.json"


def named_range(op: str, function: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        with record_function(f"ops.{op}"):
            return function(*args, **kwargs)

    return call


class Profiler:
    """Records from the step `first` until `finish`, into `folder` if there is one."""

    def __init__(self, folder: Path | None, device: torch.device, first: int) -> None:
        self.folder, self.first = folder, first
        self._activities = [
            ProfilerActivity.CPU,
            *[ProfilerActivity.CUDA] * (device.type == "cuda"),
        ]
        self._profile: profile | None = None

    def before(self, step: int) -> None:
        if self.folder and step == self.first:
            self._profile = profile(activities=self._activities, acc_events=True)
            self._profile.start()

    def finish(self) -> None:
        if self._profile and self.folder:
            self._profile.stop()
            self._profile.export_chrome_trace(str(self.folder / TRACE))
            self._profile = None
            log.info("Wrote %s, which https://ui.perfetto.dev opens.", self.folder / TRACE)
