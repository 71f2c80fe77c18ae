"""Reads text files, JSON Lines and Parquet as documents, a chunk at a time."""

import contextlib
import io
import json
from collections.abc import Callable, Generator, Iterable, Iterator
from pathlib import Path
from typing import Any, TextIO

from orthotrain.data.formats import COMPRESSIONS, PARQUET, format_of, has_rows, place_of
from orthotrain.data.parquet import read_columns, require_column
from orthotrain.errors import UsageError
from orthotrain.extras import import_extra

Document = Iterable[str]  # its text, in chunks of any size

CHUNK = 1 << 20  # characters in one read
LONGEST_JSON_LINE = 1 << 25  # characters

_BYTE_ORDER_MARK = "\ufeff"


def read_documents(
    files: Iterable[Path], encoding: str, field: str, advance: Callable[[int], None]
) -> Iterator[tuple[Path, Document]]:
    """Each text file, and `field` of each row. `advance` hears how many bytes were read."""
    for file in files:
        if not has_rows(file):
            yield file, _read(file, encoding, advance, lambda text: text.read(CHUNK))
            continue
        if format_of(file) in PARQUET:
            require_column(file, field)
        for number, row in read_rows(file, encoding, [field], advance):
            yield file, [_text_field(row, field, file, number)]


def read_rows(
    file: Path, encoding: str, fields: list[str], advance: Callable[[int], None]
) -> Generator[tuple[int, dict[str, Any]], None, None]:
    """Each row of JSON Lines or Parquet, with its number. Of Parquet, only `fields` are read."""
    if format_of(file) in PARQUET:
        yield from enumerate(read_columns(file, fields, advance), start=1)
        return
    lines = _read(file, encoding, advance, lambda text: text.readline(LONGEST_JSON_LINE))
    for number, line in enumerate(lines, start=1):
        if line.strip():
            yield number, _parsed(line, fields[0], f"{file}, line {number}")


def require_whole_characters(text: str, where: str) -> None:
    """JSON can spell one half of a surrogate pair, which no tokenizer takes."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        half = ascii(text[error.start])
        raise UsageError(f"{where} holds {half}, which is half of a character.") from error


def first_bytes(file: Path) -> bytes:
    """Of a text file's content, which may be compressed."""
    with _explained(file, "utf-8"), file.open("rb") as raw, _decompressed(file, raw) as stream:
        return bytes(stream.read(64))


def _read(
    file: Path, encoding: str, advance: Callable[[int], None], take: Callable[[TextIO], str]
) -> Iterator[str]:
    with (
        _explained(file, encoding),
        file.open("rb") as raw,
        io.TextIOWrapper(_decompressed(file, raw), encoding) as text,
    ):
        done = 0
        while chunk := take(text):
            if "\0" in chunk:  # as UTF-16 with no byte-order mark does, which decodes as UTF-8
                raise UnicodeError("it holds NUL characters")
            yield chunk if done else chunk.removeprefix(_BYTE_ORDER_MARK)
            position = raw.tell()  # in bytes on the disk, unlike text.tell()
            advance(position - done)
            done = position


def _decompressed(file: Path, raw: io.BufferedReader) -> Any:
    if module := COMPRESSIONS.get(file.suffix.lower()):
        return import_extra(module, f"Reading {file}", extra="data").open(raw, "rb")
    return raw


@contextlib.contextmanager
def _explained(file: Path, encoding: str) -> Iterator[None]:
    try:
        yield
    except UnicodeError as error:
        raise UsageError(
            f"{file} is not text in data.encoding={encoding}: {getattr(error, 'reason', error)}.\n"
            "Set data.encoding to the file's own, such as cp1252 or utf-16 (utf-16-le if it has "
            "no byte-order mark), or save it as UTF-8. If it is no text at all, move it away."
        ) from error
    except LookupError as error:
        raise UsageError(
            f"data.encoding={encoding} is not a text encoding. Use one such as utf-8 or cp1252."
        ) from error
    except UsageError:
        raise
    except Exception as error:  # each decompressor has errors of its own
        if isinstance(error, OSError) and error.strerror:
            raise UsageError(f"{file} can't be read: {error.strerror}.") from error
        if file.suffix.lower() not in COMPRESSIONS:
            raise
        raise UsageError(
            f"{file} is damaged, cut short, or not the {file.suffix} that its name says: {error}."
        ) from error


def _parsed(line: str, field: str, where: str) -> dict[str, Any]:
    shape = f'Each line must be one object, such as {{"{field}": "..."}}.'
    if line.lstrip().startswith("["):
        raise UsageError(
            f"{where} is not a JSON object, but opens an array. {shape} "
            "For a file that is one array, `jq -c '.[]'` writes JSON Lines."
        )
    if len(line) >= LONGEST_JSON_LINE:
        raise UsageError(
            f"{where} is past the limit of {LONGEST_JSON_LINE:,} characters. {shape} "
            "A text file can hold a document of any size."
        )
    try:
        record = json.loads(line, strict=False)
    except json.JSONDecodeError as error:
        cause = f"{error.msg} (column {error.pos + 1})"
        raise UsageError(f"{where} is not valid JSON: {cause}. {shape}") from error
    except (ValueError, RecursionError) as error:  # a number too long, or nesting too deep
        raise UsageError(f"{where} can't be read: {error}.") from error
    if not isinstance(record, dict):
        raise UsageError(f"{where} is not a JSON object. {shape}")
    return record


def _text_field(row: dict[str, Any], field: str, file: Path, number: int) -> str:
    if isinstance(text := row.get(field), str):
        if not text.isascii():
            require_whole_characters(text, f"{file}, line {number}")
        return text
    where = place_of(file, number)
    if field in row:
        value = json.dumps(text, default=repr, skipkeys=True)[:40]
        raise UsageError(f'{where} has {value} as its "{field}", which is no string.')
    remedy = "Set data.field to the one that holds the text."
    if field == "text" and ("messages" in row or "completion" in row):
        remedy = "Keep conversations in files of their own, and mix the two with data.path=[a,b]."
    raise UsageError(f'{where} has no "{field}" field, only {list(row)[:8]}. {remedy}')
