"""Turns Ctrl-C and SIGTERM into a request to stop, which a loop honours when it is ready."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass


@dataclass
class StopRequest:
    signal: int = 0  # the first that arrived, or 0
    ctrl_c: bool = False


@contextmanager
def deferring_signals(then: Callable[[], object] = lambda: None) -> Iterator[StopRequest]:
    """Note each signal and call `then`. A second Ctrl-C raises KeyboardInterrupt as usual."""
    request = StopRequest()

    def note(number: int, frame: object) -> None:
        if number == signal.SIGINT and request.ctrl_c:
            raise KeyboardInterrupt
        request.signal = request.signal or number
        request.ctrl_c |= number == signal.SIGINT
        then()

    may_handle = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGINT, signal.SIGTERM) if may_handle else ()
    previous = {number: signal.signal(number, note) for number in numbers}
    try:
        yield request
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
