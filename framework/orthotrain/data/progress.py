"""Shows how far a pass over a corpus has come."""

import contextlib
from collections.abc import Callable, Iterator

from orthotrain.progress import showing_progress

_LINE_EVERY = 5.0  # seconds


@contextlib.contextmanager
def byte_progress(title: str, total: int) -> Iterator[Callable[[int], None]]:
    """Yields a function to call with each count of bytes read."""
    done = 0

    def advance(count: int) -> None:
        nonlocal done
        if count:
            done += count
            show(f"{title}: {done / 1e6:.0f} of {total / 1e6:.0f} MB", done, total)

    with showing_progress(_LINE_EVERY) as show:
        yield advance
