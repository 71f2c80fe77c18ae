"""Spreads a sweep's jobs over the GPUs, by locks in a folder that they share."""

import itertools
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import torch
from filelock import Timeout

from orthotrain import TrainerConfig, lock_on


def visible_gpus() -> list[str]:
    """Each GPU, as CUDA_VISIBLE_DEVICES names it."""
    count, visible = torch.cuda.device_count(), os.environ.get("CUDA_VISIBLE_DEVICES")
    return visible.split(",")[:count] if visible else [str(index) for index in range(count)]


@contextmanager
def claimed_gpus(trainer: TrainerConfig, folder: Path) -> Iterator[dict[str, str]]:
    """The environment in which a job sees the GPUs that the fewest other jobs are using."""
    gpus = visible_gpus() if trainer.device in ("auto", "cuda") else []
    if len(gpus) <= trainer.processes:
        yield {}
        return
    claimed: list[str] = []
    with ExitStack() as locks:
        # A job locks one seat on each of its GPUs, and lower seats fill first.
        for seat in itertools.count():
            for index, gpu in enumerate(gpus):
                if gpu not in claimed and len(claimed) < trainer.processes:
                    with suppress(Timeout):
                        lock = lock_on(folder / f"gpu-{index}-{seat}")
                        lock.acquire(timeout=0)
                        locks.callback(lock.release)
                        claimed.append(gpu)
            if len(claimed) == trainer.processes:
                break
        yield {"CUDA_VISIBLE_DEVICES": ",".join(claimed)}
