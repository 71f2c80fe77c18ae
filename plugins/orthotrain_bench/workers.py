"""Runs jobs in processes of their own: they get ready together, and are timed one at a time."""

import math
import os
import resource
import signal
import sys
import tempfile
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, redirect_stdout, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import torch

from orthotrain import RunFailed, RunPlan, Worker, showing_progress
from orthotrain_bench.timing import OUT_OF_MEMORY, describe_error, synchronize

Result = TypeVar("Result")

EXIT_SECONDS = 10  # for a process to tidy up after it has answered
_READY = "ready"


@dataclass(frozen=True)
class Turns:
    """What a job is given. It compiles, waits, and then measures. It may wait again."""

    wait: Callable[[], None] = lambda: None  # returns once the job has the machine to itself
    announce: Callable[[str], None] = lambda doing: None


Job = Callable[[Turns], Result]


@dataclass(frozen=True)
class Crash:
    """What a job gives in place of its result."""

    reason: str


@dataclass(frozen=True)
class _News:
    doing: str


def run_in_turns(
    jobs: Sequence[Job[Result]], plan: RunPlan, *, parallel: int | None, cold: bool
) -> Iterator[tuple[int, Result | Crash]]:
    """Each job's index and result, as it ends. A job that runs out of memory is retried alone."""
    parallel, done = parallel or math.ceil(0.75 * (os.cpu_count() or 1)), 0
    works = [partial(_work, job, plan.ops.device, plan.memory_bytes) for job in jobs]

    def announce(doing: str) -> None:
        with redirect_stdout(sys.stderr):  # so that the tables stay clean
            show(doing, done, len(jobs))

    waves = deque(range(len(jobs))[at : at + parallel] for at in range(0, len(jobs), parallel))
    with showing_progress(0) as show:
        while waves:
            wave = waves.popleft()
            for place, result in _run_wave([works[index] for index in wave], cold, announce):
                if result == Crash(OUT_OF_MEMORY) and len(wave) > 1:
                    waves.appendleft(wave[place : place + 1])
                else:
                    done += 1
                    yield wave[place], result


def _run_wave(
    works: Sequence[Callable[..., Any]], cold: bool, announce: Callable[[str], None]
) -> Iterator[tuple[int, Any]]:
    with ExitStack() as stack:
        workers = []
        for work in works:
            cache = stack.enter_context(tempfile.TemporaryDirectory()) if cold else None
            caches = {"TRITON_CACHE_DIR": cache, "TORCHINDUCTOR_CACHE_DIR": cache} if cache else {}
            worker = Worker("its process", work, environment=caches)
            workers.append(stack.enter_context(closing(worker)))
        waiting = deque(enumerate(_answers(workers, announce)))
        while waiting:
            place, answer = waiting.popleft()
            if answer == _READY:
                workers[place].send(None)
                [answer] = _answers([workers[place]], announce)
            if answer == _READY:
                waiting.append((place, answer))
            else:
                yield place, answer


def _answers(workers: list[Worker], announce: Callable[[str], None]) -> list[Any]:
    """For each, `_READY`, or else its result, after which the process and its memory are gone."""
    answers: dict[Worker, Any] = {}
    while working := [worker for worker in workers if worker not in answers]:
        for worker in working:
            try:  # one that works alone is being timed, so it isn't polled
                answer = worker.receive(timeout=0.01 if len(working) > 1 else None)
            except TimeoutError:
                continue
            except RunFailed as death:
                answer = Crash(str(death).removesuffix("."))
            if isinstance(answer, _News):
                announce(answer.doing)
                worker.send(None)
                continue
            if answer != _READY:
                worker.close(patience=EXIT_SECONDS)
            answers[worker] = answer
    return [answers[worker] for worker in workers]


def _work(
    job: Job[Result], device: torch.device, memory_bytes: int, exchange: Callable[[Any], Any]
) -> Result | Crash:
    def wait() -> None:
        synchronize(device)
        torch.cuda.empty_cache()
        exchange(_READY)

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle
    try:
        if device.type == "cuda":
            torch.cuda.set_device(device)
        else:
            with suppress(ValueError):  # there is a lower limit already
                resource.setrlimit(resource.RLIMIT_DATA, (memory_bytes,) * 2)  # don't swap
        return job(Turns(wait, lambda doing: exchange(_News(doing))))
    except Exception as error:
        return Crash(describe_error(error))
