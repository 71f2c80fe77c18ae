"""Reads one column of a Parquet file, a few rows at a time."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from orthotrain.data.formats import refuse_by_content
from orthotrain.errors import UsageError
from orthotrain.hub import import_extra

_ROWS = 256  # decoded at once
_BUFFER = 1 << 20  # bytes; with no buffer, pyarrow reads a whole row group's column at once


def read_column(file: Path, column: str, advance: Callable[[int], None]) -> Iterator[str]:
    """The text in each row. `advance` hears of the file's bytes in step with its rows."""
    arrow = import_extra("pyarrow", f"Reading {file}", extra="data")
    parquet = import_extra("pyarrow.parquet", f"Reading {file}", extra="data")
    with file.open("rb") as stream:
        if (first_bytes := stream.read(64))[:4] != b"PAR1":
            refuse_by_content(file, first_bytes)
        try:
            table = parquet.ParquetFile(stream, buffer_size=_BUFFER, pre_buffer=False)
            yield from _texts(table, file, column, advance)
        except (arrow.ArrowException, OSError, UnicodeError) as error:
            raise UsageError(f"{file} is damaged, cut short, or not Parquet: {error}") from error


def _texts(table: Any, file: Path, column: str, advance: Callable[[int], None]) -> Iterator[str]:
    if column not in (names := table.schema_arrow.names):
        raise UsageError(
            f'{file} has no "{column}" column, only {names[:8]}. '
            "Set data.field to the one that holds the text."
        )
    size, rows, row, done = file.stat().st_size, table.metadata.num_rows, 0, 0
    for batch in table.iter_batches(_ROWS, columns=[column], use_threads=False):
        for text in batch.column(0).to_pylist():
            row += 1
            if not isinstance(text, str):
                value = "null" if text is None else repr(text)[:40]
                raise UsageError(
                    f'{file}, row {row} has {value} as its "{column}", which is no string.'
                )
            yield text
        position = size * row // max(rows, 1)
        advance(position - done)
        done = position
