"""The points at which a run can let other runs in its process go on, as a sweep's jobs do."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Protocol, TypeVar

Value = TypeVar("Value")


class Turn(Protocol):
    def give_way(self, waits: bool) -> None:
        """Between steps or validation batches. With `waits`, the run will wait for its stream."""

    def aside(self, function: Callable[[], Any]) -> Any:
        """The result of a function that needs only the CPU, and changes nothing."""


_turn: ContextVar[Turn | None] = ContextVar("turn", default=None)


@contextmanager
def taking_turns(turn: Turn) -> Iterator[None]:
    """Have this thread's run call `turn` at those points."""
    token = _turn.set(turn)
    try:
        yield
    finally:
        _turn.reset(token)


def give_way(*, waits: bool = False) -> None:
    """Never call this inside a step, where a graph may be being captured."""
    if turn := _turn.get():
        turn.give_way(waits)


def aside(function: Callable[[], Value]) -> Value:
    value: Value = turn.aside(function) if (turn := _turn.get()) else function()
    return value
