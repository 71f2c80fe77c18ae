"""Runs jobs in processes of their own: they get ready together, and are timed one at a time."""

import math
import os
import signal
import sys
import tempfile
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import torch

from orthotrain.bench.measuring import OUT_OF_MEMORY, describe_error, synchronize
from orthotrain.processes import EXIT_SECONDS, Died, Exchange, Worker
from orthotrain.training.memory import capacity

if sys.platform != "win32":
    import resource

Result = TypeVar("Result")
# A job is given `wait_for_turn`, which returns once the job has the machine to itself. It compiles,
# waits, and then measures. It may wait again, to let each of the others have a turn.
Job = Callable[[Callable[[], None]], Result]

_READY = "ready"


@dataclass(frozen=True)
class Crash:
    """What a job gives in place of its result."""

    reason: str


def announce(doing: str) -> None:
    """A line of progress, from any process. It goes to stderr, so that the tables stay clean."""
    print(f"  {doing}", file=sys.stderr, flush=True)


def run_in_turns(
    jobs: Sequence[Job[Result]], device: torch.device, *, parallel: int | None, cold: bool
) -> Iterator[tuple[int, Result | Crash]]:
    """Each job's index and result, as it ends. A job that runs out of memory is retried alone."""
    parallel = parallel or math.ceil(0.75 * (os.cpu_count() or 1))
    for first in range(0, len(jobs), parallel):
        wave, crowded = jobs[first : first + parallel], []
        for place, result in _run_wave(wave, device, cold):
            if result == Crash(OUT_OF_MEMORY) and len(wave) > 1:
                crowded.append(first + place)
            else:
                yield first + place, result
        for index in crowded:
            [(_, result)] = _run_wave([jobs[index]], device, cold)
            yield index, result


def _run_wave(
    jobs: Sequence[Job[Any]], device: torch.device, cold: bool
) -> Iterator[tuple[int, Any]]:
    with ExitStack() as stack:
        workers = []
        for job in jobs:
            cache = stack.enter_context(tempfile.TemporaryDirectory()) if cold else None
            caches = {"TRITON_CACHE_DIR": cache, "TORCHINDUCTOR_CACHE_DIR": cache} if cache else {}
            worker = Worker("A timing", partial(_work, job, device), environment=caches)
            workers.append(stack.enter_context(closing(worker)))
        waiting = deque(enumerate([_answer(worker) for worker in workers]))
        while waiting:
            place, answer = waiting.popleft()
            if answer == _READY:
                workers[place].send(None)
                answer = _answer(workers[place])
            if answer == _READY:
                waiting.append((place, answer))
            else:
                yield place, answer


def _answer(worker: Worker) -> Any:
    """`_READY`, or else the job's result, after which the process and its memory are gone."""
    try:
        answer = worker.receive()
    except Died as death:
        answer = Crash(f"its process ended with status {death.code}")
    if answer != _READY:
        worker.close(patience=EXIT_SECONDS)
    return answer


def _work(job: Job[Result], device: torch.device, exchange: Exchange) -> Result | Crash:
    def wait_for_turn() -> None:
        synchronize(device)
        torch.cuda.empty_cache()
        exchange(_READY)

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle
    try:
        if device.type == "cuda":
            torch.cuda.set_device(device)
        elif sys.platform != "win32":
            with suppress(ValueError):  # there is a lower limit already
                resource.setrlimit(resource.RLIMIT_DATA, (capacity(device),) * 2)  # don't swap
        return job(wait_for_turn)
    except Exception as error:
        return Crash(describe_error(error))
