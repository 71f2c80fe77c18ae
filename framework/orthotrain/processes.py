"""Calls functions in processes of their own, and ends them all as soon as one fails."""

import multiprocessing
import os
import pickle
import signal
import sys
import threading
import time
from collections.abc import Callable, Mapping
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any, TypeVar

import torch

from orthotrain.errors import Interrupted, RunFailed, UsageError
from orthotrain.logs import explain
from orthotrain.signals import UNSAVED, deferring_signals

Value = TypeVar("Value")

POLL_SECONDS = 0.2
EXIT_SECONDS = 10  # for a process to tidy up after it has answered
_DIED = 0.0  # the time given to a death with no answer, which puts it before any error


def run_apart(
    functions: Mapping[str, Callable[[], Value]],
    *,
    environment: Mapping[str, str] | None = None,
    threads: int | None = None,
    should_stop: Callable[[], bool] = lambda: False,
) -> list[Value]:
    """Call each picklable function in a new process, and return their results in order.

    The keys name the processes in errors. Ctrl-C, SIGTERM and `should_stop` reach them as SIGTERM,
    and they never outlive the caller.
    """
    # One server imports torch, and each process is forked from it, with no device or thread yet.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__])
    if multiprocessing.get_start_method(allow_none=True) == "loky":  # a child can't look that up
        multiprocessing.set_start_method("spawn", force=True)
    settings = {**os.environ, **(environment or {})}, threads or torch.get_num_threads()
    children: dict[Connection, BaseProcess] = {}
    with deferring_signals() as request:
        try:
            for name, function in functions.items():
                receiver, sender = context.Pipe(duplex=False)
                arguments = pickle.dumps(function), sender, *settings
                child = context.Process(target=_serve, args=arguments, name=name)
                child.start()
                sender.close()
                children[receiver] = child
            outcomes = _collect(children, lambda: bool(request.signal) or should_stop())
            for process in children.values():
                process.join(EXIT_SECONDS)
        finally:
            for receiver, process in children.items():
                process.kill()
                process.join()
                receiver.close()
    if stop := next((one for one in outcomes if isinstance(one, Interrupted)), None):
        raise Interrupted(stop.message, request.signal or stop.signal)
    return outcomes


def _collect(
    children: Mapping[Connection, BaseProcess], should_stop: Callable[[], bool]
) -> list[Any]:
    outcomes: dict[Connection, Any] = {}
    stopping = False
    while waiting := [receiver for receiver in children if receiver not in outcomes]:
        if not stopping and (stopping := should_stop()):
            for receiver in waiting:
                children[receiver].terminate()
        wait(waiting, POLL_SECONDS)
        failures = []
        for receiver in filter(Connection.poll, waiting):
            when, outcome = _receive(receiver, children[receiver])
            outcomes[receiver] = outcome
            if isinstance(outcome, BaseException) and not isinstance(outcome, Interrupted):
                failures.append((when, outcome))
        if failures:  # the later ones are peers that lost their connection to the first
            when, error = min(failures, key=lambda failure: failure[0])
            raise Interrupted(UNSAVED, signal.SIGTERM) if stopping and when == _DIED else error
    return [outcomes[receiver] for receiver in children]


def _receive(receiver: Connection, process: BaseProcess) -> tuple[float, Any]:
    """When the process ended, and its result or error."""
    try:
        when, outcome = pickle.loads(receiver.recv_bytes())
    except (EOFError, OSError):
        process.join()
        code = process.exitcode or 0
        how = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with {code}"
        return _DIED, RunFailed(f"{process.name} {how}.")
    return when, outcome


def _serve(function: bytes, sender: Connection, environment: dict[str, str], threads: int) -> None:
    threading.Thread(target=_follow_parent, daemon=True).start()
    os.environ.clear()  # the server's is as it was when the server started
    os.environ.update(environment)
    torch.set_num_threads(threads)
    try:
        outcome = pickle.loads(function)()
    except (UsageError, RunFailed, Interrupted) as error:
        outcome = error
    except KeyboardInterrupt:
        outcome = Interrupted(UNSAVED, signal.SIGINT)
    except Exception as error:  # as text, since not every error survives pickling
        outcome = RunFailed(f"{multiprocessing.current_process().name} failed:\n{explain(error)}")
    sys.stdout.flush()
    sys.stderr.flush()
    sender.send_bytes(pickle.dumps((time.time(), outcome)))


def _follow_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
