"""Runs checks in worker processes, so that they run in parallel and a crash fails only one."""

import gc
import os
import random
import tempfile
import threading
import time
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from queue import LifoQueue
from typing import Any

import torch

from orthotrain.gates.engine.checks import Check, Context, Mismatch, Omitted, Result, perform
from orthotrain.system.processes import Died, Holder, answers
from orthotrain.system.world import local_group

OnResult = Callable[[Result, int], None]  # given each result, and the number of checks planned

MOST_WORKERS = 16
GPU_BYTES_PER_WORKER = 2 << 30  # a CUDA context, and the tensors of a medium case
CHECKS_PER_WORKER = 8  # a worker with fewer checks would cost more to start than it saves
LONG_RUN = 500  # with this many checks, even two workers on a CPU save time
_ENVIRONMENT = {"OMP_NUM_THREADS": "1", "TORCHINDUCTOR_COMPILE_THREADS": "2"}
_until_exit = ExitStack()  # contexts that stay open for the rest of a worker's life


def workers_for(checks: int, device: torch.device) -> int:
    """The number of workers that is worth starting on this machine, which may be 0."""
    cores = len(os.sched_getaffinity(0))
    count = min(cores, MOST_WORKERS, checks // CHECKS_PER_WORKER)
    if device.type == "cuda":
        free, _ = torch.cuda.mem_get_info(device)
        return max(1, min(count, free // GPU_BYTES_PER_WORKER))
    return count if count >= (2 if checks >= LONG_RUN else 4) else 0


class Pool:
    """Runs each check once, in one of `size` workers, or in this process if `size` is 0."""

    def __init__(self, context: Context, size: int, known: Iterable[Result]) -> None:
        self.context = context
        self.slots = [_Slot(context) for _ in range(size)]
        self._known = {repr(result.check): result for result in known}
        self._idle: LifoQueue[_Slot] = LifoQueue()  # the last one used has the warmest caches
        for slot in self.slots:
            self._idle.put(slot)

    def perform(self, check: Check) -> Result:
        if repr(check) not in self._known:
            self._known[repr(check)] = self._perform(check)
        return self._known[repr(check)]

    def perform_all(self, checks: Sequence[Check], progress: OnResult, total: int) -> list[Result]:
        """The results in the order of `checks`. Those that need the whole device go last, alone."""
        results: dict[int, Result] = {}
        threads, over = ThreadPoolExecutor(max(1, len(self.slots))), threading.Event()

        def perform_batch(batch: list[int]) -> dict[int, Result]:
            return {i: self.perform(checks[i]) for i in batch if not over.is_set()}

        try:
            futures = [threads.submit(perform_batch, batch) for batch in self._batches(checks)]
            for future in as_completed(futures):
                for i, result in future.result().items():
                    results[i] = result
                    progress(result, total)
        finally:
            over.set()
            threads.shutdown(wait=False, cancel_futures=True)
        for i, check in enumerate(checks):
            if i not in results:
                results[i] = self.perform(check)
                progress(results[i], total)
        return [results[i] for i in range(len(checks))]

    def close(self) -> None:
        for slot in self.slots:
            slot.close()

    def _perform(self, check: Check) -> Result:
        if not self.slots or isinstance(check, Omitted):
            return perform(check, self.context)
        slot = self._idle.get()
        try:
            return slot.perform(check)
        finally:
            self._idle.put(slot)

    def _batches(self, checks: Sequence[Check]) -> list[list[int]]:
        """The checks that can run side by side, in batches for one worker each."""
        shared = [i for i, check in enumerate(checks) if self.slots and not check.exclusive]
        if self.context.device.type == "cuda":
            # Neighbouring checks need the same kernels. Run in order, every worker would compile
            # the same kernel at the same time.
            random.Random(0).shuffle(shared)
            return [[i] for i in shared]
        families = defaultdict(list)
        for i in shared:
            families[checks[i].family].append(i)
        return list(reversed(families.values()))  # the long ones, on whole models, go first


class Host:
    """Keeps what `make()` returns in a process of its own, or in each of several ranks.

    A crash, or a wait of more than `gate.timeout`, raises `Mismatch`. Call `wait` before `ask`.
    """

    def __init__(
        self, make: Callable[[], Any], context: Context, *, ranks: int = 1, **options: Any
    ) -> None:
        self.context = context
        with ExitStack() as stack:
            store = Path(stack.enter_context(tempfile.TemporaryDirectory())) / "store"
            makers = [partial(_make_there, make, rank, ranks, store) for rank in range(ranks)]
            holders = (Holder(f"Process {i}", one, **options) for i, one in enumerate(makers))
            self._workers = [stack.enter_context(closing(holder)) for holder in holders]
            self.close = stack.pop_all().close

    def ask(self, question: Callable[[Any], Any]) -> list[Any]:
        """Call a function on what each rank keeps, and return their answers."""
        for worker in self._workers:
            worker.send(question)
        return self.wait()

    def wait(self, *, timed: bool = True) -> list[Any]:
        start, limit = time.monotonic(), self.context.gate.timeout

        def keep_time() -> None:
            if timed and time.monotonic() > start + limit:
                raise Mismatch(f"it was still running after gate.timeout={limit:g} seconds")

        try:
            return answers(self._workers, meanwhile=keep_time)
        except Died as error:
            how = f"signal {-error.code}" if error.code < 0 else f"status {error.code}"
            raise Mismatch(f"its process died with {how}") from None


def _make_there(make: Callable[[], Any], rank: int, ranks: int, store: Path) -> Any:
    if ranks > 1:  # gloo, since it lets two ranks share one GPU
        _until_exit.enter_context(local_group(torch.device("cpu"), rank, ranks, store))
    return make()


class _Slot:
    """Holds one worker, which is started on first use and restarted after a crash."""

    def __init__(self, context: Context) -> None:
        self.context = context
        self._host: Host | None = None

    def perform(self, check: Check) -> Result:
        result: Result
        try:
            ((result, healthy),) = (self._host or self._start()).ask(partial(_perform_there, check))
        except Mismatch as crash:
            result, healthy = Result(check, "failed", reason=str(crash)), False
        if not healthy:
            self.close()
        return result

    def close(self) -> None:
        host, self._host = self._host, None
        if host:
            host.close()

    def _start(self) -> Host:
        make = partial(_set_up_worker, self.context)
        host = self._host = Host(make, self.context, environment=_ENVIRONMENT, threads=1)
        host.wait(timed=False)
        return host


def _set_up_worker(context: Context) -> Context:
    warnings.filterwarnings("ignore", "Attempting to run cuBLAS")  # PyTorch handles this itself
    return context


def _perform_there(check: Check, context: Context) -> tuple[Result, bool]:
    """The result, and whether the worker is still usable. A bad memory access on a GPU ends it."""
    result = perform(check, context)
    if context.device.type == "cuda":
        try:
            torch.cuda.synchronize(context.device)
            if check.exclusive:
                gc.collect()
                torch.cuda.empty_cache()
        except RuntimeError:
            return result, False
    return result, not (result.traceback and check.fragile)
