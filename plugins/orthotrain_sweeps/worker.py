"""What runs in a process of the pool: one job after another, or several that take turns."""

import ctypes
import gc
import logging
import os
import pickle
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any, TextIO

import torch

from orthotrain import (
    Config,
    Interrupted,
    RunFailed,
    UsageError,
    caching_in,
    deferring_signals,
    taking_turns,
)
from orthotrain_sweeps.sharing import FEW_THREADS
from orthotrain_sweeps.turns import Turn

# PyTorch has 32 streams. A job takes two, for its step and its validation, and two graphs that were
# captured on one stream would share cuBLAS's workspace.
JOBS_IN_A_LIFE = 16
POLL_SECONDS = 0.05

_log = logging.getLogger("orthotrain")
_here = threading.local()  # with the `number` of this thread's job

News = tuple[int | None, str, Any]  # a job's number, what kind of news it is, and its content


@dataclass
class Order:
    number: int
    config: Config
    folder: Path


@dataclass(frozen=True)
class ProcessSetup:
    """What the jobs of one process have in common."""

    run_job: Callable[[Config, Path], float | None]
    directory: str
    environment: dict[str, str]
    cache_dir: str | None
    gpu: int | None  # its index in that environment
    takes_turns: bool
    is_quiet: bool  # the sweep's bar stands in for the jobs' own lines


def serve(
    setup: ProcessSetup, first: Order, exchange: Callable[[list[News]], list[Order | None]]
) -> None:
    """Run the orders that come, until None does."""
    orders, news = SimpleQueue[Order | None](), SimpleQueue[News]()
    threads = torch.get_num_threads()
    orders.put(first)
    os.chdir(setup.directory)
    sys.stdout, sys.stderr = (_Forwarded(name, news) for name in ("stdout", "stderr"))
    # A job restores these as it ends, which must change nothing for the jobs beside it.
    _log.setLevel(logging.INFO)
    _log.propagate = False
    with caching_in(setup.cache_dir), deferring_signals():
        threading.Thread(target=_relay, args=(exchange, orders, news), daemon=True).start()
        gc.freeze()  # so that collecting after each job takes no time
        while True:
            try:
                order = orders.get(timeout=POLL_SECONDS)  # a signal is handled only in this thread
            except Empty:
                continue
            if order is None:
                return
            if setup.takes_turns:
                arguments = setup, order, news, threads
                threading.Thread(target=_run_in_turns, args=arguments, daemon=True).start()
            else:
                news.put(_run(setup, order))


def _relay(
    exchange: Callable[[list[News]], list[Order | None]],
    orders: SimpleQueue[Order | None],
    news: SimpleQueue[News],
) -> None:
    """Swap news for orders with the pool."""
    received: list[Order | None] = []
    while None not in received:
        sent = []
        with suppress(Empty):
            sent.append(news.get(timeout=POLL_SECONDS))
        try:
            received = exchange(sent + [news.get() for _ in range(news.qsize())])
        except (EOFError, OSError):  # the sweep was killed, and this process is about to follow
            return
        for order in received:
            orders.put(order)


def _run(setup: ProcessSetup, order: Order) -> News:
    """A failure is a `mishap` if another job may have caused it, by a CUDA error or by its size."""
    _here.number, _log.handlers = order.number, [_Muting()] if setup.is_quiet else []
    outcome: Any
    try:
        how, outcome = "end", setup.run_job(order.config, order.folder)
    except KeyboardInterrupt as stop:
        how, outcome = "end", Interrupted(str(stop), getattr(stop, "signal", signal.SIGINT))
    except BaseException as error:
        is_ours = isinstance(error, UsageError | RunFailed)
        cause = error.__cause__ if is_ours else error
        is_mishap = isinstance(cause, RuntimeError | MemoryError)
        how = "mishap" if is_mishap and not isinstance(cause, RunFailed) else "end"
        outcome = RunFailed(f"Job {order.number} failed:\n{traceback.format_exc().rstrip()}")
        # A copy has no traceback to keep the run alive, and not every error survives pickling.
        with suppress(Exception):
            outcome = pickle.loads(pickle.dumps(error)) if is_ours else outcome
    for stream in sys.stdout, sys.stderr:
        getattr(stream, "end_line", str)()
    gc.collect()
    # glibc keeps freed memory, which would count in the next job's peak.
    if setup.gpu is None and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
    with suppress(RuntimeError):  # after a CUDA error every call fails
        torch.cuda.empty_cache()
    return order.number, how, outcome


def _run_in_turns(setup: ProcessSetup, order: Order, news: SimpleQueue[News], threads: int) -> None:
    def on_first_step() -> None:
        news.put((order.number, "begun", None))
        if setup.gpu is not None:  # the weights are drawn, and idle threads would spin
            torch.set_num_threads(min(threads, FEW_THREADS))

    with Turn(on_first_step) as turn:
        try:
            torch.set_num_threads(threads)
            if setup.gpu is not None:
                turn.stream = _streams(setup.gpu).pop()
                torch.cuda.set_stream(turn.stream)
        except RuntimeError as error:  # the GPU is too full even for a context
            outcome: News = order.number, "mishap", RunFailed(f"The job couldn't start: {error}")
        else:
            with taking_turns(turn):
                outcome = _run(setup, order)
    news.put(outcome)


@cache
def _streams(gpu: int) -> list[torch.cuda.Stream]:
    """Streams that are made in a row go to different queues of the GPU."""
    return [torch.cuda.Stream(gpu) for _ in range(JOBS_IN_A_LIFE)]


class _Muting(logging.Handler):
    """Keeps all but warnings off the terminal. They still reach train.log."""

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno < logging.WARNING:
            record.unprinted = True


class _Forwarded:
    """Stands in for a standard stream, and gives each line to the pool to print."""

    def __init__(self, name: str, news: SimpleQueue[News]) -> None:
        self._name, self._news, self._begun = name, news, ""
        self._stream: TextIO = getattr(sys, name)
        self._pid = os.getpid()

    def write(self, text: str) -> int:
        if os.getpid() != self._pid:  # a fork, which has no way to the pool
            return self._stream.write(text)
        *lines, self._begun = (self._begun + text).split("\n")
        for line in lines:
            self._news.put((getattr(_here, "number", None), self._name, line))
        return len(text)

    def end_line(self) -> None:
        self.write("\n" * bool(self._begun))

    def isatty(self) -> bool:
        return False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)
