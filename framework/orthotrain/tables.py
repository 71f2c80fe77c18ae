"""Plain tables, which read the same on a terminal and in a log, and never cut a figure short."""

from collections.abc import Iterable, Sequence


def print_table(headings: Sequence[str], rows: Iterable[Sequence[str]], *, words: int) -> None:
    """Print a table. The first `words` columns and the last one hold text, and the rest figures."""
    lines = [headings, *rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for *cells, last in lines:
        padded = [
            cell.ljust(widths[place]) if place < words else cell.rjust(widths[place])
            for place, cell in enumerate(cells)
        ]
        print("  ".join([*padded, last]).rstrip(), flush=True)


def figure(value: float | None, form: str, unit: float = 1) -> str:
    return "" if value is None else format(value / unit, form)
