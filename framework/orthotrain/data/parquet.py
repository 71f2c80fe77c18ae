"""Reads some columns of a Parquet file, a few rows at a time."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from orthotrain.data.formats import refuse_by_content
from orthotrain.errors import UsageError
from orthotrain.extras import import_extra

_ROWS = 256  # decoded at once
_BUFFER = 1 << 20  # bytes; with no buffer, pyarrow reads a whole row group's column at once


def read_columns(
    file: Path, columns: list[str], advance: Callable[[int], None]
) -> Iterator[dict[str, Any]]:
    """Each row, with those of `columns` that exist. `advance` is told how many bytes were read."""
    with _opened(file) as table:
        present = [name for name in table.schema_arrow.names if name in columns]
        size, rows, row, done = file.stat().st_size, table.metadata.num_rows, 0, 0
        for batch in table.iter_batches(_ROWS, columns=present, use_threads=False):
            for values in batch.to_pylist():
                yield {name: _without_nulls(value) for name, value in values.items()}
            row += batch.num_rows
            position = size * row // max(rows, 1)
            advance(position - done)
            done = position


def require_column(file: Path, column: str) -> None:
    with _opened(file) as table:
        names = table.schema_arrow.names
    if column not in names:
        raise UsageError(
            f'{file} has no "{column}" column, only {names[:8]}. '
            "Set data.field to the one that holds the text."
        )


def _without_nulls(value: Any) -> Any:
    """Parquet gives each object every key that another in its column has, with null as its value.

    Left in, these would reach a chat template, which prints a tool call's arguments as they are.
    """
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value


@contextlib.contextmanager
def _opened(file: Path) -> Iterator[Any]:
    arrow = import_extra("pyarrow", f"Reading {file}", extra="data")
    parquet = import_extra("pyarrow.parquet", f"Reading {file}", extra="data")
    with file.open("rb") as stream:
        if (first_bytes := stream.read(512))[:4] != b"PAR1":
            refuse_by_content(file, first_bytes)
        try:
            yield parquet.ParquetFile(stream, buffer_size=_BUFFER, pre_buffer=False)
        except (arrow.ArrowException, OSError, UnicodeError) as error:
            raise UsageError(f"{file} is damaged, cut short, or not Parquet: {error}") from error
