"""Reads a file as text or as rows, a little at a time. Its name alone says which format it has."""

import contextlib
import csv
import io
import json
import mmap
import re
from collections.abc import Callable, Generator, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from orthotrain.errors import UsageError
from orthotrain.system.extras import import_extra

Advance = Callable[[int], None]  # is told how many more of a file's bytes have been read
Document = Iterable[str]  # its text, in chunks of any size
Row = dict[str, Any]
Rows = Generator[tuple[int, Row], None, None]  # each with the number of its line or row

TOKENS = ".bin", ".npy"
JSON_LINES = ".jsonl", ".ndjson"
SEPARATORS = {".csv": ",", ".tsv": "\t"}
PARQUET = ".parquet", ".pq"
ARROW = ".arrow", ".feather"
# For each suffix, the module whose `open` decompresses it.
COMPRESSIONS = {
    ".gz": "gzip",
    ".bz2": "bz2",
    ".xz": "lzma",
    ".zst": "backports.zstd",
    ".zstd": "backports.zstd",
}
_UNREADABLE = {
    ".zip .tar .tgz .tbz .tbz2 .txz .tzst .7z .rar .lz4 .br .npz": "an archive. Unpack it first",
    ".doc .docx .odt .rtf .pdf .epub .ppt .pptx .pages": (
        "a document with formatting. Save its text as .txt first"
    ),
    ".xls .xlsx .ods .psv .orc .avro .h5 .sqlite .pkl .pickle .pt .safetensors": (
        "in a format that orthotrain doesn't read. Save it as JSON Lines, CSV or Parquet"
    ),
    ".png .jpg .jpeg .gif .webp .mp3 .mp4 .wav": (
        "an image or a recording, which holds no text. Move it out of the corpus"
    ),
}

CHUNK = 1 << 20  # characters in one read
LONGEST_ROW = 1 << 25  # characters
MOST_GROWTH = 200  # how many times a file may grow as it is unpacked. Real text grows 3 to 10.
_FREE_BYTES = 1 << 24  # of a compressed file, before that limit applies
_LOOK_AHEAD = 1 << 19  # compressed bytes
_FREE_TABLE_BYTES = 1 << 30  # more for a table, which stores a value that repeats only once
_TABLE_ROWS = 16  # the most that become Python objects at once

_BYTE_ORDER_MARK = "\ufeff"
_JSON = json.JSONDecoder(strict=False)  # which allows a tab or a line end inside a string
_NOT_SPACE = re.compile(r"\S")
_SURROGATE = re.compile("[\ud800-\udfff]")  # JSON can spell one alone, which no tokenizer takes
_ONE_OBJECT = 'Each row must be one object, such as {"messages": [...]} or {"text": "..."}.'


def uncompressed(file: Path) -> Path:
    """The name that a file would have once it was decompressed."""
    return file.with_suffix("") if file.suffix.lower() in COMPRESSIONS else file


def format_of(file: Path) -> str:
    """The suffix that says how to read a file: .jsonl for both a.jsonl and a.JSONL.gz."""
    return uncompressed(file).suffix.lower()


def has_rows(file: Path) -> bool:
    return format_of(file) in (*JSON_LINES, ".json", *SEPARATORS, *PARQUET, *ARROW)


def place_of(file: Path, number: int) -> str:
    """Names a row in a message, as in "a.jsonl, line 3" or "a.parquet, row 3"."""
    return f"{file}, {'line' if format_of(file) in (*JSON_LINES, *SEPARATORS) else 'row'} {number}"


def refuse_unreadable(file: Path) -> None:
    suffix = format_of(file)
    for suffixes, cause in _UNREADABLE.items():
        if suffix in suffixes.split():
            raise UsageError(f"{file} is {cause}.")
    if suffix in (*TOKENS, *PARQUET, *ARROW) and file != uncompressed(file):
        raise UsageError(f"{file} is compressed, but a {suffix} is read in place. Unpack it first.")
    if file.stat().st_size < 200 and file.read_bytes().startswith(b"version https://git-lfs"):
        raise UsageError(f"{file} is a Git LFS pointer, and not the data. Run `git lfs pull`.")


def read_documents(file: Path, encoding: str, field: str, advance: Advance) -> Iterator[Document]:
    """A text file as one document, or else the `field` of each row."""
    if has_rows(file):
        for number, row in read_rows(file, encoding, [field], advance):
            yield [_text_field(row, field, file, number)]
    else:
        yield read_text(file, encoding, advance)


def read_text(file: Path, encoding: str, advance: Advance) -> Iterator[str]:
    """A file's text in chunks, with LF for every line end."""
    with _decoded(file, encoding, advance) as text:
        chunk = text.read(CHUNK + 1).removeprefix(_BYTE_ORDER_MARK)
        while chunk:
            yield _without_nul(chunk)
            chunk = text.read(CHUNK)


def read_rows(
    file: Path, encoding: str, fields: list[str] | None, advance: Advance, *, raw_json: bool = False
) -> Rows:
    """Each row, as JSON Lines would give it. Columns that aren't in `fields` may be left out.

    With `raw_json`, a value of Arrow's JSON type stays a string.
    """
    suffix = format_of(file)
    if suffix in JSON_LINES:
        yield from _json_lines(file, _lines(file, encoding, advance))
    elif suffix in SEPARATORS:
        yield from _csv_rows(file, _lines(file, encoding, advance, newline=""))
    elif suffix == ".json":
        yield from enumerate(_JsonFile(file, read_text(file, encoding, advance)), start=1)
    else:
        yield from enumerate(_table_rows(file, fields, advance, raw_json), start=1)


def _text_field(row: Row, field: str, file: Path, number: int) -> str:
    if isinstance(text := row.get(field), str):
        if not text.isascii() and (half := _SURROGATE.search(text)):
            where = place_of(file, number)
            raise UsageError(f"{where} holds {half[0]!a}, which is half of a character.")
        return text
    where = place_of(file, number)
    if field in row:
        value = json.dumps(text, default=repr, skipkeys=True)[:40]
        raise UsageError(f'{where} has {value} as its "{field}", which is not a string.')
    remedy = (
        "Set data.field to the one that holds the text, or for a question and its answer, call "
        'them "prompt" and "completion".'
    )
    if field == "text" and ("messages" in row or "completion" in row):
        remedy = "Keep conversations in files of their own, and mix the two with data.path=[a,b]."
    elif format_of(file) in SEPARATORS:
        remedy += f" {_csv_shape(file)}"
    names = [key[:40] for key in row][:8]
    raise UsageError(f'{where} has no "{field}" field, only {names}. {remedy}')


# Bytes and text


class Unpacked(io.RawIOBase):
    """The bytes of an open file, after any decompression. It refuses one that grows too much."""

    def __init__(self, file: Path, raw: io.BufferedReader, advance: Advance) -> None:
        self.file, self.raw, self.advance = file, raw, advance
        self.position = self.size = 0  # of the bytes read so far: on the disk, and unpacked
        self.stream = raw
        if module := COMPRESSIONS.get(file.suffix.lower()):
            self.stream = import_extra(module, f"Reading {file}", extra="data").open(raw, "rb")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        try:
            count = self.stream.readinto(buffer)
        except Exception as error:  # each decompressor has errors of its own
            raise _damaged(self.file, error) from error
        self.advance(self.raw.tell() - self.position)
        self.position, self.size = self.raw.tell(), self.size + count
        _limit_growth(self.file, self.position, self.size - _FREE_BYTES)
        return count


def _limit_growth(file: Path, packed: int, unpacked: int) -> None:
    if unpacked > MOST_GROWTH * packed:
        raise UsageError(
            f"{file} grows more than {MOST_GROWTH}-fold as it is unpacked, which is the limit, "
            "since it could fill the disk.\nIf that is what it should hold, unpack it first."
        )


@contextlib.contextmanager
def _decoded(
    file: Path, encoding: str, advance: Advance, newline: str | None = None
) -> Iterator[io.TextIOWrapper]:
    try:
        with file.open("rb") as raw:
            if file != uncompressed(file):  # look ahead, since unpacking is faster than parsing
                ahead = Unpacked(file, raw, lambda _: None)
                while ahead.position < _LOOK_AHEAD and ahead.read(1 << 16):
                    pass
                raw.seek(0)
            unpacked = io.BufferedReader(Unpacked(file, raw, advance), 1 << 16)
            yield io.TextIOWrapper(unpacked, encoding, newline=newline)
    except UnicodeError as error:
        raise _not_text(str(file), encoding, error) from error
    except LookupError as error:
        raise UsageError(
            f"data.encoding={encoding} is not a text encoding. Use one such as utf-8 or cp1252."
        ) from error
    except OSError as error:
        raise UsageError(f"{file} can't be read: {error.strerror}.") from error


def _lines(
    file: Path, encoding: str, advance: Advance, newline: str | None = None
) -> Iterator[str]:
    with _decoded(file, encoding, advance, newline) as text:
        number = 1
        try:
            while line := text.readline(LONGEST_ROW):
                if len(line) == LONGEST_ROW:
                    raise _too_long(place_of(file, number))
                yield _without_nul(line if number > 1 else line.removeprefix(_BYTE_ORDER_MARK))
                number += 1
        except UnicodeError as error:
            if isinstance(error, UnicodeDecodeError):  # the decoder reads some lines ahead
                number += error.object[: error.start].decode(encoding, "ignore").count("\n")
            raise _not_text(place_of(file, number), encoding, error) from error


def _without_nul(text: str) -> str:
    if "\0" in text:  # as binary data and UTF-16 do, which may well decode as UTF-8
        raise UnicodeError("it holds NUL characters")
    return text


def _not_text(where: str, encoding: str, error: UnicodeError) -> UsageError:
    return UsageError(
        f"{where} is not text in data.encoding={encoding}: {getattr(error, 'reason', error)}.\n"
        "Set data.encoding to the file's own, such as cp1252 or utf-16 (utf-16-le if it has no "
        "byte-order mark), or save it as UTF-8. If it is not text, end its name with its format, "
        "such as .gz, .parquet or .bin, or move it out of the corpus."
    )


def _damaged(file: Path, error: Exception) -> UsageError:
    return UsageError(
        f"{file} is damaged, cut short, or not the {file.suffix} that its name says: {error}"
    )


def _too_long(where: str) -> UsageError:
    return UsageError(
        f"{where} is past the limit of {LONGEST_ROW:,} characters for a row. "
        "A text file can hold a document of any size."
    )


# JSON and CSV


def _json_lines(file: Path, lines: Iterable[str]) -> Rows:
    for number, line in enumerate(lines, start=1):
        if not line.strip():
            continue
        try:
            row = _JSON.decode(line)
        except (ValueError, RecursionError) as error:  # also a huge number, or deep nesting
            row = error
        if not isinstance(row, dict):
            remedy = "If the whole file is one array, end its name with .json."
            raise _not_a_row(place_of(file, number), row, remedy if line[0] == "[" else "")
        yield number, row


def _not_a_row(where: str, found: Any, remedy: str = "") -> UsageError:
    """`found` is a value that is no object, or the error that the parser raised."""
    cause = "is not a JSON object"
    if isinstance(found, Exception):
        cause = f"is not valid JSON: {found}"
    if isinstance(found, json.JSONDecodeError):
        cause = f"is not valid JSON: {found.msg} (near {found.doc[found.pos :][:20]!r})"
    return UsageError(f"{where} {cause}. {remedy or _ONE_OBJECT}")


class _JsonFile:
    """The rows of a .json: the objects of an array, or objects that follow one another."""

    def __init__(self, file: Path, chunks: Iterator[str]) -> None:
        self.file, self.chunks = file, chunks
        self.text, self.position = "", 0  # the part of the file that is in memory
        self.rows = 0  # that have been read

    def __iter__(self) -> Iterator[Row]:
        while self._peek():
            if not self._skip("["):
                yield self._row()
            elif not self._skip("]"):
                yield self._row()
                while self._skip(","):
                    yield self._row()
                if not self._skip("]"):
                    raise UsageError(
                        f"{place_of(self.file, self.rows)} is followed by neither a comma nor the "
                        "] that ends the array. The file is damaged or cut short."
                    )

    def _row(self) -> Row:
        self.rows += 1
        self._peek()
        while True:
            try:
                row, self.position = _JSON.raw_decode(self.text, self.position)
            except json.JSONDecodeError as error:
                row = error
                # The row may only be cut off by the end of a chunk, as in `{"a": fal`.
                if error.msg.startswith("Unterminated") or error.pos > len(self.text) - 16:
                    if len(self.text) - self.position >= LONGEST_ROW:
                        raise _too_long(place_of(self.file, self.rows)) from None
                    if self._read_more():
                        continue
            except (ValueError, RecursionError) as error:
                row = error
            if not isinstance(row, dict):
                raise _not_a_row(place_of(self.file, self.rows), row)
            return row

    def _peek(self) -> str:
        """The next character that isn't white space, or "" at the end of the file."""
        while not (found := _NOT_SPACE.search(self.text, self.position)):
            self.position = len(self.text)
            if not self._read_more():
                return ""
        self.position = found.start()
        return found[0]

    def _skip(self, character: str) -> bool:
        is_next = self._peek() == character
        self.position += is_next
        return is_next

    def _read_more(self) -> bool:
        if chunk := next(self.chunks, ""):
            self.text, self.position = self.text[self.position :] + chunk, 0
        return bool(chunk)


def _csv_rows(file: Path, lines: Iterable[str]) -> Rows:
    csv.field_size_limit(max(csv.field_size_limit(), LONGEST_ROW))
    reader = csv.reader(lines, delimiter=SEPARATORS[format_of(file)], strict=True)
    header: list[str] = []
    number = 1  # the line on which the row starts
    try:
        for cells in reader:
            if len(cells) != len(header) and not any(map(str.strip, cells)):
                pass  # a blank line
            elif not header:
                header = cells
                if len(names := list(filter(None, header))) > len(set(names)):
                    raise csv.Error("two columns have the same name")
            elif len(cells) != len(header):
                raise csv.Error(f"it has {len(cells)} cells, and the header has {len(header)}")
            elif any(cells):
                yield number, dict(zip(header, cells, strict=True))
            number = reader.line_num + 1
    except csv.Error as error:
        where = place_of(file, number)
        raise UsageError(f"{where} can't be read: {error}. {_csv_shape(file)}") from error


def _csv_shape(file: Path) -> str:
    return (
        f"The first line of a {format_of(file)} must name its columns, with "
        f"{SEPARATORS[format_of(file)]!r} between them. A cell that holds that, a line end or a "
        "quote goes in double quotes, with its own quotes doubled."
    )


# Parquet and Arrow


def _table_rows(
    file: Path, fields: list[str] | None, advance: Advance, raw_json: bool
) -> Iterator[Row]:
    arrow = import_extra("pyarrow", f"Reading {file}", extra="data")
    packed, unpacked, position = file.stat().st_size, 0, 0
    read = _parquet_batches if format_of(file) in PARQUET else _arrow_batches
    as_json = partial(_as_json, arrow.types, str if raw_json else _JSON.decode)
    with file.open("rb") as stream:
        try:
            for batch, reached in read(arrow, stream, fields):
                unpacked += batch.nbytes
                _limit_growth(file, packed, unpacked - _FREE_TABLE_BYTES)
                kinds = {column.name: column.type for column in batch.schema}
                count = _rows_at_once(batch.nbytes, len(batch))
                for first in range(0, len(batch), count):
                    for row in batch.slice(first, count).to_pylist():
                        yield {key: as_json(kinds[key], x) for key, x in row.items()}
                advance(reached - position)
                position = reached
        except (arrow.ArrowException, OSError, ValueError, OverflowError, RecursionError) as error:
            raise _damaged(file, error) from error


def _parquet_batches(arrow: Any, stream: Any, fields: list[str] | None) -> Iterator[Any]:
    """Each batch of rows, and how far into the file it reaches."""
    parquet = import_extra("pyarrow.parquet", "Reading Parquet", extra="data")
    size, done = stream.seek(0, io.SEEK_END), 0
    # With no buffer, pyarrow reads a whole row group's column at once.
    table = parquet.ParquetFile(stream, buffer_size=CHUNK, pre_buffer=False)
    columns = _columns(table.schema_arrow, fields)
    for number in range(table.num_row_groups):
        group = table.metadata.row_group(number)
        count = _rows_at_once(group.total_byte_size, group.num_rows)
        for batch in table.iter_batches(count, [number], columns, use_threads=False):
            done += len(batch)
            yield batch, size * done // max(table.metadata.num_rows, 1)


def _arrow_batches(arrow: Any, stream: Any, fields: list[str] | None) -> Iterator[Any]:
    """The same for Arrow. Its file format is its stream format between a mark and an index."""
    mapped = mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ)  # a batch may be the whole file
    source = arrow.BufferReader(mapped)
    source.seek(8 if mapped[:6] == b"ARROW1" else 0)
    for whole in arrow.ipc.open_stream(source):
        batch = whole.select(_columns(whole.schema, fields))
        batch.validate(full=True)  # or else a damaged offset would be followed
        yield batch, source.tell()
        mapped.madvise(mmap.MADV_DONTNEED)


def _columns(schema: Any, fields: list[str] | None) -> list[str]:
    """Those in `fields`, or if there are none then all but times, which Python may not hold."""
    times = "time", "date", "duration"
    names = [column.name for column in schema if not str(column.type).startswith(times)]
    return [name for name in schema.names if name in (fields or ())] or names


def _rows_at_once(size: int, rows: int) -> int:
    return max(1, min(_TABLE_ROWS, CHUNK * rows // max(size, 1)))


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
