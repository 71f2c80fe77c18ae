"""Progress and tables, which read well on a terminal and in a log."""

import logging
import re
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext

from rich import progress
from rich.console import Console
from rich.table import Table
from rich.text import Text

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_BYTE_COUNTS = 5.0


@contextmanager
def showing_progress(seconds_between_lines: float) -> Iterator[Callable[[str, int, int], None]]:
    """Yields a function to call with the job's state in words, the amount done and the total."""
    console = Console(stderr=True)
    words = progress.TextColumn("{task.description}", markup=False)
    columns = words, progress.BarColumn(), progress.TimeRemainingColumn()
    is_shown = sys.stdout.isatty()  # if not, what is printed meanwhile must still reach its file
    bar = progress.Progress(*columns, console=console, transient=True, redirect_stdout=is_shown)
    task, due = bar.add_task("", total=None), time.monotonic() + seconds_between_lines

    def show(state: str, done: int, total: int) -> None:
        nonlocal due
        bar.update(task, description=state, completed=done, total=total)
        if not console.is_terminal and time.monotonic() >= due:
            log.info("%s", state)
            due = time.monotonic() + seconds_between_lines

    with bar if console.is_terminal else nullcontext():
        yield show


@contextmanager
def byte_progress(title: str, total: int) -> Iterator[Callable[[int], None]]:
    """The same for a pass over files. Its function is called with each count of bytes read."""
    done = 0

    def advance(count: int) -> None:
        nonlocal done
        done += count
        show(f"{title}: {done / 1e6:.0f} of {total / 1e6:.0f} MB", done, total)

    with showing_progress(_SECONDS_BETWEEN_BYTE_COUNTS) as show:
        yield advance


def printable(text: str) -> str:
    """`text` with its control characters replaced, so that it can't control a terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "\N{REPLACEMENT CHARACTER}", text)


def print_table(
    headings: Sequence[str], rows: Iterable[Sequence[str | Text]], *, words: int
) -> None:
    """Print a table. The first `words` columns and the last one hold text, and the rest figures."""
    table = Table(box=None, pad_edge=False)
    for place, heading in enumerate(headings):
        is_text = place < words or place == len(headings) - 1
        table.add_column(Text(heading), justify="left" if is_text else "right", no_wrap=True)
    for row in rows:  # as `Text`, or rich would read brackets as markup
        table.add_row(*(Text(cell) if isinstance(cell, str) else cell for cell in row))
    console = Console(width=10_000)  # let the terminal wrap a long line
    with console.capture() as printed:
        console.print(table)
    print(*(line.rstrip() for line in printed.get().splitlines()), sep="\n", flush=True)
