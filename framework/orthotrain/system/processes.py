"""The one way to run work in another process: ranks, sweep jobs, checks and timings all use it."""

import multiprocessing
import os
import pickle
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, nullcontext, suppress
from functools import partial
from multiprocessing.connection import Connection, wait
from types import ModuleType
from typing import Any, TypeVar

import cloudpickle
import torch

from orthotrain.errors import ON_PURPOSE, Interrupted, RunFailed, UsageError
from orthotrain.system.fork_server import worker_context
from orthotrain.system.logs import explain, steady_streams
from orthotrain.system.signals import UNSAVED, deferring_signals

Value = TypeVar("Value")
# How a worker's function talks to its parent: it gives an answer, and gets the next message back.
Exchange = Callable[[Any], Any]

POLL_SECONDS = 0.2
EXIT_SECONDS = 10  # for a process to tidy up after it has answered
_starting = threading.Lock()


class Died(RunFailed):
    """A worker that ended without answering."""

    def __init__(self, name: str, code: int) -> None:
        super().__init__(name, code)
        self.name, self.code = name, code  # its exit status, or minus the signal that killed it

    def __str__(self) -> str:
        if self.code < 0:
            return f"{self.name} was killed by {signal.Signals(-self.code).name}."
        return f"{self.name} exited with {self.code}."


class Worker:
    """A new process that calls `function(exchange)`. What that returns is its last answer.

    It never outlives its parent. As with any multiprocessing, it first imports the parent's main
    script. With `by_value` it doesn't, and is sent copies of what that script or a notebook
    defines, lambdas included.
    """

    def __init__(
        self,
        name: str,
        function: Callable[[Exchange], Any],
        *,
        environment: Mapping[str, str] | None = None,
        threads: int | None = None,
        by_value: bool = False,
    ) -> None:
        self.name, self._dumps = name, cloudpickle.dumps if by_value else pickle.dumps
        self.answered_at = 0.0  # when it last answered, by its own clock; 0 if it has died
        settings = {**os.environ, **(environment or {})}, threads or torch.get_num_threads()
        pickled = self._dumps(function)
        context = worker_context()
        # In a joblib worker the start method is joblib's own, which a child may not know.
        if multiprocessing.get_start_method(allow_none=True) == "loky":
            multiprocessing.set_start_method("spawn", force=True)
        with _starting, _hiding_main_script() if by_value else nullcontext():
            self.pipe, theirs = context.Pipe()
            self.process = context.Process(
                target=_serve, args=(pickled, theirs, *settings), name=name
            )
            self.process.start()
            theirs.close()

    def send(self, message: Any) -> None:
        with suppress(ConnectionError):  # `receive` reports a worker that has died
            self.pipe.send_bytes(self._dumps(message))

    def receive(self, timeout: float | None = None) -> Any:
        """The next answer. Raises the function's error, `Died`, or `TimeoutError`."""
        if not self.pipe.poll(timeout):
            raise TimeoutError
        try:
            self.answered_at, answer = pickle.loads(self.pipe.recv_bytes())
        except (EOFError, OSError):
            self.process.join()
            self.answered_at = 0.0
            raise Died(self.name, self.process.exitcode or 0) from None
        if isinstance(answer, BaseException):
            raise answer
        return answer

    def close(self, patience: float = 0) -> None:
        """Kill the worker, after giving it `patience` seconds to end by itself."""
        self.process.join(patience)
        self.process.kill()
        self.process.join()
        self.pipe.close()


class Holder(Worker):
    """A worker that keeps what `make()` returns. Send it functions to call on that."""

    def __init__(self, name: str, make: Callable[[], Any], **options: Any) -> None:
        super().__init__(name, partial(_hold, make), by_value=True, **options)


def answers(
    workers: Sequence[Worker], *, meanwhile: Callable[[], object] = lambda: None
) -> list[Any]:
    """Wait for each worker's next answer. `Interrupted` is returned, and other errors are raised.

    When workers depend on each other, only the earliest error gives the cause, so that is the one
    that is raised.
    """
    found: dict[Worker, Any] = {}
    while waiting := [worker for worker in workers if worker not in found]:
        meanwhile()
        wait([worker.pipe for worker in waiting], POLL_SECONDS)
        errors = {}
        for worker in (worker for worker in waiting if worker.pipe.poll()):
            try:
                found[worker] = worker.receive()
            except Interrupted as stop:
                found[worker] = stop
            except (UsageError, RunFailed) as error:
                errors[worker] = error
        if errors:
            raise errors[min(errors, key=lambda worker: worker.answered_at)]
    return [found[worker] for worker in workers]


def run_apart(
    functions: Mapping[str, Callable[[], Value]],
    *,
    environment: Mapping[str, str] | None = None,
    threads: int | None = None,
    should_stop: Callable[[], bool] = lambda: False,
) -> list[Value]:
    """Call each picklable function in a worker of its own, and return their results in order.

    The keys name the workers in errors, and all are ended as soon as one fails. Ctrl-C, SIGTERM
    and `should_stop` reach them as SIGTERM.
    """
    workers: list[Worker] = []
    stopping = False

    def pass_on_a_stop() -> None:
        nonlocal stopping
        if not stopping and (stopping := bool(request.signal) or should_stop()):
            for worker in workers:
                worker.process.terminate()

    with deferring_signals() as request, ExitStack() as stack:
        for name, function in functions.items():
            worker = Worker(
                name, partial(_call, function), environment=environment, threads=threads
            )
            workers.append(stack.enter_context(closing(worker)))
        try:
            outcomes = answers(workers, meanwhile=pass_on_a_stop)
        except Died:
            if stopping:
                raise Interrupted(UNSAVED, signal.SIGTERM) from None
            raise
        for worker in workers:
            worker.process.join(EXIT_SECONDS)
    if stop := next((one for one in outcomes if isinstance(one, Interrupted)), None):
        raise Interrupted(stop.message, request.signal or stop.signal)
    return outcomes


@contextmanager
def _hiding_main_script() -> Iterator[None]:
    """Keep a child from importing the main script, which might run again if it has no guard."""
    main, sys.modules["__main__"] = sys.modules["__main__"], ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = main


# The rest runs in the worker.


def _serve(function: bytes, pipe: Connection, environment: dict[str, str], threads: int) -> None:
    def answer(value: Any) -> None:
        sys.stdout.flush()
        sys.stderr.flush()
        pipe.send_bytes(pickle.dumps((time.time(), value)))

    def exchange(value: Any) -> Any:
        answer(value)
        return pickle.loads(pipe.recv_bytes())

    threading.Thread(target=_exit_with_parent, daemon=True).start()
    os.environ.clear()  # the fork server's environment dates from when it started
    os.environ.update(environment)
    torch.set_num_threads(threads)
    try:
        with steady_streams():
            outcome = pickle.loads(function)(exchange)
    except ON_PURPOSE as error:
        outcome = error
    except KeyboardInterrupt:
        outcome = Interrupted(UNSAVED, signal.SIGINT)
    except Exception as error:  # as text, since not every error survives pickling
        outcome = RunFailed(f"{multiprocessing.current_process().name} failed:\n{explain(error)}")
    answer(outcome)


def _call(function: Callable[[], Value], exchange: Exchange) -> Value:
    return function()


def _hold(make: Callable[[], Any], exchange: Exchange) -> None:
    """Call `make`, answer None, and then answer each function sent by calling it on the result."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle
    held, result = make(), None
    while True:
        result = exchange(result)(held)


def _exit_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
