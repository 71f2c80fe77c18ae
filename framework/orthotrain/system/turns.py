"""The points at which a run can let other runs in its process go on, as a sweep's jobs do."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_give_way: ContextVar[Callable[[bool], None] | None] = ContextVar("give_way", default=None)


@contextmanager
def taking_turns(function: Callable[[bool], None]) -> Iterator[None]:
    """Have this thread's run call `function(waits)` between steps, and between validation batches.

    `waits` says that the run is about to wait for all that it has queued on the device.
    """
    token = _give_way.set(function)
    try:
        yield
    finally:
        _give_way.reset(token)


def give_way(*, waits: bool = False) -> None:
    """Never call this inside a step, where a graph may be being captured."""
    if function := _give_way.get():
        function(waits)
