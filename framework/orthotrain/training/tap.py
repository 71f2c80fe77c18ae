"""A way to listen in on a model's op calls for a while."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from orthotrain.registry.bound import Function

# Is called as `listener(op, function, args, kwargs)`, and must call the function.
TapListener = Callable[[str, Function, tuple[Any, ...], dict[str, Any]], Any]


class Tap:
    """Pass its `wrap` to `bind`, and `listening` then sees every call of those ops."""

    def __init__(self) -> None:
        self._listener: TapListener | None = None

    def wrap(self, op: str, function: Function) -> Function:
        def tapped(*args: Any, **kwargs: Any) -> Any:
            if self._listener is None:
                return function(*args, **kwargs)
            return self._listener(op, function, args, kwargs)

        return tapped

    @contextmanager
    def listening(self, listener: TapListener) -> Iterator[None]:
        self._listener = listener
        try:
            yield
        finally:
            self._listener = None
