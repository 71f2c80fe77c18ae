"""Parquet and Arrow through pyarrow, a few rows at a time."""

import io
import mmap
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from orthotrain import DataFile, import_extra
from orthotrain_formats.compression import damaged, limit_growth
from orthotrain_formats.text_rows import JSON, Row, Rows

_BYTES_AT_ONCE = 1 << 20
_FREE_BYTES = 1 << 30  # before growth is limited. A table stores a value that repeats only once.
_TABLE_ROWS = 16  # the most that become Python objects at once


def parquet_rows(file: DataFile, decode: Callable[[str], Any] = JSON.decode) -> Rows:
    """`decode` is given each value of Arrow's JSON type."""
    yield from enumerate(_table_rows(file, _parquet_batches, decode), start=1)


def arrow_rows(file: DataFile) -> Rows:
    yield from enumerate(_table_rows(file, _arrow_batches, JSON.decode), start=1)


def _table_rows(
    file: DataFile, read: Callable[..., Iterator[Any]], decode: Callable[[str], Any]
) -> Iterator[Row]:
    arrow = import_extra("pyarrow", f"Reading {file}", extra="data")
    packed, unpacked, position = file.path.stat().st_size, 0, 0
    as_json = partial(_as_json, arrow.types, decode)
    with file.path.open("rb") as stream:
        try:
            for batch, reached in read(arrow, stream, file.field):
                unpacked += batch.nbytes
                limit_growth(file, packed, unpacked - _FREE_BYTES)
                kinds = {column.name: column.type for column in batch.schema}
                count = _rows_at_once(batch.nbytes, len(batch))
                for first in range(0, len(batch), count):
                    for row in batch.slice(first, count).to_pylist():
                        yield {key: as_json(kinds[key], x) for key, x in row.items()}
                if file.advance:
                    file.advance(reached - position)
                position = reached
        except (arrow.ArrowException, OSError, ValueError, OverflowError, RecursionError) as error:
            raise damaged(file, error) from error


def _parquet_batches(arrow: Any, stream: Any, field: str | None) -> Iterator[Any]:
    """Each batch of rows, and how far into the file it reaches."""
    parquet = import_extra("pyarrow.parquet", "Reading Parquet", extra="data")
    size, done = stream.seek(0, io.SEEK_END), 0
    # With no buffer, pyarrow reads a whole row group's column at once.
    table = parquet.ParquetFile(stream, buffer_size=_BYTES_AT_ONCE, pre_buffer=False)
    columns = _columns(table.schema_arrow, field)
    for number in range(table.num_row_groups):
        group = table.metadata.row_group(number)
        count = _rows_at_once(group.total_byte_size, group.num_rows)
        for batch in table.iter_batches(count, [number], columns, use_threads=False):
            done += len(batch)
            yield batch, size * done // max(table.metadata.num_rows, 1)


def _arrow_batches(arrow: Any, stream: Any, field: str | None) -> Iterator[Any]:
    """The same for Arrow. Its file format is its stream format between a mark and an index."""
    mapped = mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ)  # a batch may be the whole file
    source = arrow.BufferReader(mapped)
    source.seek(8 if mapped[:6] == b"ARROW1" else 0)
    for whole in arrow.ipc.open_stream(source):
        batch = whole.select(_columns(whole.schema, field))
        batch.validate(full=True)  # or else a damaged offset would be followed
        yield batch, source.tell()
        mapped.madvise(mmap.MADV_DONTNEED)


def _columns(schema: Any, field: str | None) -> list[str]:
    """`field`, or if there is none then all but times, which Python may not hold."""
    times = "time", "date", "duration"
    names = [column.name for column in schema if not str(column.type).startswith(times)]
    return [name for name in schema.names if name == field] or names


def _rows_at_once(size: int, rows: int) -> int:
    return max(1, min(_TABLE_ROWS, _BYTES_AT_ONCE * rows // max(size, 1)))


def _as_json(types: Any, decode: Callable[[str], Any], kind: Any, value: Any) -> Any:
    """A value of this Arrow type, as JSON Lines would hold it.

    A struct has every key that any other in its column has, as null, and a chat template would
    print those among a tool call's arguments. A null inside Arrow's JSON type is the user's own.
    """
    if isinstance(value, str):
        is_json = getattr(kind, "extension_name", None) == "arrow.json"
        return decode(value) if is_json else value
    if value is None or not types.is_nested(kind) or types.is_union(kind):
        return value
    inner = partial(_as_json, types, decode)
    if types.is_struct(kind):
        given = {key: item for key, item in value.items() if item is not None}
        return {key: inner(kind.field(key).type, item) for key, item in given.items()}
    if types.is_map(kind):
        return {key: inner(kind.item_type, item) for key, item in value}
    return [inner(kind.value_type, item) for item in value]
