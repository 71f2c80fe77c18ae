"""Turns Ctrl-C, SIGTERM and SIGHUP into a request to stop, which a loop honours when it can."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from orthotrain.errors import Interrupted

UNSAVED = "Stopped before anything more was saved."


class StopRequest:
    """A signal handler. A second Ctrl-C raises KeyboardInterrupt as usual."""

    def __init__(self, then: Callable[[], object]) -> None:
        self._then, self._ctrl_c, self._signal = then, False, 0
        outer = signal.getsignal(signal.SIGINT)
        self._outer = outer if isinstance(outer, StopRequest) else None

    @property
    def signal(self) -> int:
        """The first that arrived, or 0. Another thread learns of it from the main thread's."""
        return self._signal or (self._outer.signal if self._outer else 0)

    def __call__(self, number: int, frame: object) -> None:
        if number == signal.SIGINT and self._ctrl_c:
            raise KeyboardInterrupt
        self._signal = self.signal or number
        self._ctrl_c |= number == signal.SIGINT
        self._then()
        if self._outer:  # a signal that stops a job also stops its sweep
            self._outer(number, frame)


@contextmanager
def deferring_signals(then: Callable[[], object] = lambda: None) -> Iterator[StopRequest]:
    """Note each signal and call `then`, in place of ending the process."""
    request = StopRequest(then)
    with _handling(request, signal.SIGINT, *_termination_signals()):
        yield request


@contextmanager
def raising_on_sigterm() -> Iterator[None]:
    """Make SIGTERM and SIGHUP raise, so that `finally` blocks run as they do for Ctrl-C."""

    def interrupt(number: int, frame: object) -> None:
        raise Interrupted(UNSAVED, number)

    with _handling(interrupt, *_termination_signals()):
        yield


def _termination_signals() -> list[int]:
    """SIGTERM, and the SIGHUP of a closed terminal, unless nohup has said to ignore that."""
    hangs_up = signal.getsignal(signal.SIGHUP) != signal.SIG_IGN
    return [signal.SIGTERM, signal.SIGHUP] if hangs_up else [signal.SIGTERM]


@contextmanager
def _handling(handler: Callable[[int, object], None], *numbers: int) -> Iterator[None]:
    may_handle = threading.current_thread() is threading.main_thread()
    previous = {number: signal.signal(number, handler) for number in numbers if may_handle}
    try:
        yield
    finally:
        for number, restored in previous.items():
            signal.signal(number, restored)
