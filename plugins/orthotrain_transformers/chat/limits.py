"""Bounds the time and the memory of code that came with someone else's files."""

import resource
import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from pathlib import Path

_ONE_AT_A_TIME = threading.Lock()  # the limit on memory is the whole process's
_is_inside = ContextVar("is_inside", default=False)


class PastLimit(BaseException):
    """It is no `Exception`, so that the code which it interrupts doesn't catch it and go on."""


@contextmanager
def limited(seconds: float, memory: int) -> Iterator[None]:
    """Raises `PastLimit` after this much CPU time, and `MemoryError` past this many more bytes.

    The kernel keeps both limits, so they hold whatever the code does. Python delivers signals only
    to its main thread, so time is limited only there.
    """
    with sharing_limits(memory):
        is_timed = threading.current_thread() is threading.main_thread()
        try:
            if is_timed:
                signal.setitimer(signal.ITIMER_VIRTUAL, seconds)
            yield
        finally:
            if is_timed:
                signal.setitimer(signal.ITIMER_VIRTUAL, 0)


@contextmanager
def sharing_limits(memory: int) -> Iterator[None]:
    """Each `limited` within has this memory between them, which saves it a dozen system calls."""
    if _is_inside.get():
        yield
        return
    with _ONE_AT_A_TIME, ExitStack() as undo:
        undo.callback(_is_inside.reset, _is_inside.set(True))
        soft, hard = resource.getrlimit(resource.RLIMIT_AS)
        pages = int(Path("/proc/self/statm").read_bytes().split()[0])
        most = pages * resource.getpagesize() + memory
        if soft == resource.RLIM_INFINITY or most < soft:
            undo.callback(resource.setrlimit, resource.RLIMIT_AS, (soft, hard))
            resource.setrlimit(resource.RLIMIT_AS, (most, hard))
        if threading.current_thread() is threading.main_thread():
            undo.callback(signal.signal, signal.SIGVTALRM, signal.signal(signal.SIGVTALRM, _stop))
        yield


def _stop(*_: object) -> None:
    raise PastLimit
