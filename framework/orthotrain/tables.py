"""Tables, which read the same on a terminal and in a log, and never cut a figure short."""

from collections.abc import Iterable, Sequence

from rich.console import Console
from rich.table import Table
from rich.text import Text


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
