"""Runs jobs in processes of their own: they get ready together, and are timed one at a time."""

import contextlib
import math
import multiprocessing
import os
import resource
import signal
import tempfile
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any, TypeVar

import torch

from orthotrain.bench.measuring import OUT_OF_MEMORY, describe_error, synchronize
from orthotrain.training.memory import capacity

Result = TypeVar("Result")
# A job compiles, calls its argument, which returns once it has the machine to itself, and measures.
# It may call it again, to let each of the others have a turn first.
Job = Callable[[Callable[[], None]], Result]

EXIT_SECONDS = 5  # for a job that has answered, before it is killed
_READY = "ready"


@dataclass(frozen=True)
class Crash:
    """What a job gives in place of its result."""

    reason: str


def run_in_turns(
    jobs: Sequence[Job[Result]], device: torch.device, *, parallel: int | None, cold: bool
) -> Iterator[tuple[int, Result | Crash]]:
    """Each job's index and result, as it ends. One short of memory is tried again alone."""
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
    with contextlib.ExitStack() as stack:
        workers = []
        for job in jobs:
            cache = stack.enter_context(tempfile.TemporaryDirectory()) if cold else None
            workers.append(stack.enter_context(contextlib.closing(_Worker(job, device, cache))))
        waiting = deque(enumerate([worker.receive() for worker in workers]))
        while waiting:
            place, answer = waiting.popleft()
            if answer == _READY:
                answer = workers[place].take_turn()
            if answer == _READY:
                waiting.append((place, answer))
            else:
                yield place, answer


class _Worker:
    def __init__(self, job: Job[Any], device: torch.device, cache: str | None) -> None:
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["torch"])  # imported once, with no device touched
        caches = {"TRITON_CACHE_DIR": cache, "TORCHINDUCTOR_CACHE_DIR": cache} if cache else {}
        self.pipe, theirs = context.Pipe()
        arguments = job, device, theirs, {**os.environ, **caches}, torch.get_num_threads()
        self.process = context.Process(target=_serve, args=arguments)
        self.process.start()
        theirs.close()

    def receive(self) -> Any:
        """`_READY`, or else the job's result, after which the process and its memory are gone."""
        try:
            answer = self.pipe.recv()
        except (EOFError, ConnectionError):
            self.process.join()
            answer = Crash(f"its process ended with status {self.process.exitcode}")
        if answer != _READY:
            self.process.join(EXIT_SECONDS)
            self.close()
        return answer

    def take_turn(self) -> Any:
        with contextlib.suppress(ConnectionError):  # `receive` reports a process that has died
            self.pipe.send(None)
        return self.receive()

    def close(self) -> None:
        self.process.kill()
        self.process.join()
        self.pipe.close()


def _serve(
    job: Job[Any], device: torch.device, pipe: Connection, environment: dict[str, str], threads: int
) -> None:
    def wait_for_turn() -> None:
        synchronize(device)
        torch.cuda.empty_cache()
        pipe.send(_READY)
        pipe.recv()

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle
    os.environ.update(environment)  # the server's is as it was when the server started
    torch.set_num_threads(threads)
    try:
        if device.type == "cuda":
            torch.cuda.set_device(device)
        else:
            with contextlib.suppress(ValueError):  # there is a lower limit already
                resource.setrlimit(resource.RLIMIT_DATA, (capacity(device),) * 2)  # don't swap
        result = job(wait_for_turn)
    except Exception as error:
        result = Crash(describe_error(error))
    pipe.send(result)
