"""Shows how far a pass over a corpus has come."""

import contextlib
import logging
import time
from collections.abc import Callable, Iterator

from rich import progress
from rich.console import Console

log = logging.getLogger(__name__)
_LINE_EVERY = 5.0  # seconds


@contextlib.contextmanager
def byte_progress(title: str, total: int) -> Iterator[Callable[[int], None]]:
    """Yields a function to call with each count of bytes read. It draws a bar, or else logs."""
    console = Console(stderr=True)
    columns = (
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.DownloadColumn(),
        progress.TransferSpeedColumn(),
        progress.TimeRemainingColumn(),
    )
    bar = progress.Progress(*columns, console=console, transient=True)
    task = bar.add_task(title, total=total)
    done, due = 0, time.monotonic() + _LINE_EVERY

    def advance(count: int) -> None:
        nonlocal done, due
        if not count:
            return
        done += count
        bar.update(task, completed=done)
        if not console.is_terminal and time.monotonic() >= due:
            log.info("%s: %.0f of %.0f MB", title, done / 1e6, total / 1e6)
            due = time.monotonic() + _LINE_EVERY

    with bar if console.is_terminal else contextlib.nullcontext():
        yield advance
