"""Runs checks in other processes: side by side, and where a crash is only one failed check."""

import gc
import os
import pickle
import random
import signal
import subprocess
import sys
import threading
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import contextmanager, suppress
from queue import LifoQueue
from typing import Any

import torch

from orthotrain.gates.checks import Check, Omitted, Result, perform
from orthotrain.gates.session import Session
from orthotrain.gates.settings import GRAPHS
from orthotrain.registry import default_registry

MOST_WORKERS = 16
GPU_BYTES_EACH = 2 << 30  # a CUDA context, and the tensors of a medium case
CHECKS_EACH = 8  # fewer wouldn't repay a worker's start
LONG_RUN = 500  # checks, from which even two workers on a CPU repay their start

_START = (
    "import pickle, sys; sys.path[:] = pickle.load(sys.stdin.buffer);"
    "from orthotrain.gates.workers import serve; serve()"
)


def worker_count(session: Session, checks: int) -> int:
    """0 means that checks run in this process."""
    if not session.portable:
        return 0
    if session.gate.workers is not None:
        return session.gate.workers
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    count = min(cores, MOST_WORKERS, checks // CHECKS_EACH)
    if session.device.type == "cuda":
        free, _ = torch.cuda.mem_get_info(session.device)
        return max(1, min(count, free // GPU_BYTES_EACH))
    return count if count >= (2 if checks >= LONG_RUN else 4) else 0


class _Worker:
    """A child process, started on first use and again after a crash."""

    def __init__(self, session: Session) -> None:
        self.session = session
        self.process: subprocess.Popen[bytes] | None = None

    def perform(self, check: Check) -> Result:
        session, messages = self.session, list[Any]([check])
        if self.process is None:
            self.process = subprocess.Popen(
                [sys.executable, "-c", _START],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                env=os.environ | {"OMP_NUM_THREADS": "1", "TORCHINDUCTOR_COMPILE_THREADS": "2"},
            )
            messages[:0] = sys.path, (session.config, session.gate, session.folder)
        process = self.process
        assert process.stdin is not None
        assert process.stdout is not None
        alarm = threading.Timer(session.gate.timeout, process.kill)
        alarm.start()
        try:
            process.stdin.write(b"".join(map(pickle.dumps, messages)))
            process.stdin.flush()
            result: Result
            result, healthy = pickle.load(process.stdout)
        except (EOFError, OSError, pickle.UnpicklingError):
            code, healthy = process.wait(), False
            reason = f"its process died with {f'signal {-code}' if code < 0 else f'status {code}'}"
            if alarm.finished.wait(0.1):
                reason = f"it was still running after gate.timeout={session.gate.timeout:g} seconds"
            result = Result(check, "failed", reason=reason)
        finally:
            alarm.cancel()
        if not healthy:
            self.stop()
        return result

    def stop(self) -> None:
        process, self.process = self.process, None
        if process:
            process.kill()
            with suppress(OSError), process:  # closes the pipes, and waits
                pass


class Pool:
    def __init__(self, session: Session, size: int) -> None:
        self.session = session
        self.workers = [_Worker(session) for _ in range(size)]
        self._idle: LifoQueue[_Worker] = LifoQueue()  # last in, first out: the warmest one
        for worker in self.workers:
            self._idle.put(worker)

    def perform(self, check: Check) -> Result:
        if not self.workers or isinstance(check, Omitted):
            return perform(check, self.session)
        worker = self._idle.get()
        try:
            return worker.perform(check)
        finally:
            self._idle.put(worker)

    def perform_all(self, checks: Sequence[Check], done: Callable[[Result], None]) -> list[Result]:
        """The results in the order of `checks`. Those that need the whole device go last, alone."""
        results: dict[int, Result] = {}
        threads, over = ThreadPoolExecutor(max(1, len(self.workers))), threading.Event()

        def perform_batch(batch: list[int]) -> dict[int, Result]:
            return {i: self.perform(checks[i]) for i in batch if not over.is_set()}

        try:
            futures = [threads.submit(perform_batch, batch) for batch in self._batches(checks)]
            for future in as_completed(futures):
                for i, result in future.result().items():
                    results[i] = result
                    done(result)
        finally:
            over.set()
            threads.shutdown(wait=False, cancel_futures=True)
        for i, check in enumerate(checks):
            if i not in results:
                results[i] = self.perform(check)
                done(results[i])
        return [results[i] for i in range(len(checks))]

    def _batches(self, checks: Sequence[Check]) -> list[list[int]]:
        """The checks that can run side by side, in batches for one worker each."""
        shared = [i for i, check in enumerate(checks) if self.workers and not check.exclusive]
        if self.session.device.type == "cuda":
            # Neighbours need the same kernels, and would all compile them at the same time.
            random.Random(0).shuffle(shared)
            return [[i] for i in shared]
        families = defaultdict(list)
        for i in shared:
            families[checks[i].family].append(i)
        return list(reversed(families.values()))  # the long ones, on whole models, go first


@contextmanager
def open_pool(session: Session, size: int) -> Iterator[Pool]:
    pool = Pool(session, size)
    try:
        yield pool
    finally:
        for worker in pool.workers:
            worker.stop()


def serve() -> None:
    """A worker's life: read a check, write its result."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle
    warnings.filterwarnings("ignore", "Attempting to run cuBLAS")  # it mends what it warns of
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # what a plugin prints must not reach the parent as a reply
    config, gate, folder = pickle.load(sys.stdin.buffer)
    session = Session(config, gate, default_registry(), folder)
    with suppress(EOFError):
        while True:
            result = perform(pickle.load(sys.stdin.buffer), session)
            pickle.dump((result, _recovered(session, result)), replies)
            replies.flush()


def _recovered(session: Session, result: Result) -> bool:
    """A bad memory access poisons a CUDA context for good, and so can a capture that broke off."""
    if session.device.type != "cuda":
        return True
    try:
        torch.cuda.synchronize(session.device)
        if result.check.exclusive:
            gc.collect()
            torch.cuda.empty_cache()
    except RuntimeError:
        return False
    return not (result.traceback and GRAPHS in result.check.settings)
