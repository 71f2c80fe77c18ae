"""Reads text files, JSON Lines and Parquet as documents, a chunk at a time."""

import codecs
import contextlib
import io
import json
import re
from collections.abc import Callable, Generator, Iterable, Iterator
from pathlib import Path
from typing import Any

from orthotrain.data.formats import COMPRESSIONS, PARQUET, format_of, has_rows, place_of
from orthotrain.data.parquet import read_columns, require_column
from orthotrain.errors import UsageError
from orthotrain.extras import import_extra

Document = Iterable[str]  # its text, in chunks of any size

CHUNK = 1 << 20  # characters in one read
LONGEST_JSON_LINE = 1 << 25  # characters

_BYTE_ORDER_MARK = "\ufeff"
_HEAD = 1024  # bytes from which a file's real format is judged
_CONTROL_CHARACTER = re.compile("[\0-\x08\x0e-\x19]")


def read_documents(
    files: Iterable[Path], encoding: str, field: str, advance: Callable[[int], None]
) -> Iterator[tuple[Path, Document]]:
    """Each text file, and `field` of each row. `advance` is told how many bytes were read."""
    for file in files:
        if not has_rows(file):
            yield file, _read(file, encoding, advance)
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
    example = '{"messages": [...]}' if "messages" in fields else f'{{"{fields[0]}": "..."}}'
    for number, line in enumerate(_read(file, encoding, advance), start=1):
        if line.strip():
            yield number, _parsed(line, example, f"{file}, line {number}")


def require_whole_characters(text: str, where: str) -> None:
    """JSON can spell one half of a surrogate pair, which no tokenizer takes."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        half = ascii(text[error.start])
        raise UsageError(f"{where} holds {half}, which is half of a character.") from error


def json_excerpt(value: Any) -> str:
    """The start of a row's value as JSON, for a message."""
    return json.dumps(value, default=repr, skipkeys=True)[:40]


def first_keys(row: dict[str, Any]) -> list[str]:
    return [key[:40] for key in row][:8]


def first_bytes(file: Path) -> bytes:
    """The start of a file's content, after any decompression."""
    with (
        _as_usage_errors(file, "utf-8"),
        file.open("rb") as raw,
        _decompressed(file, raw) as stream,
    ):
        return bytes(stream.read(_HEAD))


def _read(file: Path, encoding: str, advance: Callable[[int], None]) -> Iterator[str]:
    """The lines of JSON Lines, or else chunks of text."""
    with (
        _as_usage_errors(file, encoding),
        file.open("rb") as raw,
        io.TextIOWrapper(_decompressed(file, raw), encoding) as text,
    ):
        by_line, line, done = has_rows(file), 1, 0
        try:
            while chunk := text.readline(LONGEST_JSON_LINE) if by_line else text.read(CHUNK):
                if "\0" in chunk:  # as UTF-16 with no byte-order mark does, which decodes as UTF-8
                    raise UnicodeError("it holds NUL characters")
                yield chunk if done else chunk.removeprefix(_BYTE_ORDER_MARK)
                position = raw.tell()  # in bytes on the disk, unlike text.tell()
                advance(position - done)
                line, done = line + 1, position
        except UnicodeError as error:
            raise _not_text(file, encoding, error, line if by_line else None) from error


def _not_text(file: Path, encoding: str, error: UnicodeError, line: int | None) -> UsageError:
    """`line` is the one that was being read, in a file that is read by lines."""
    if line is None and _is_binary(first_bytes(file)):
        return UsageError(
            f"{file} holds binary data, in a format that orthotrain doesn't know. Move it out of "
            "the corpus. If it holds token ids, end its name with .bin."
        )
    if line and isinstance(error, UnicodeDecodeError):  # the decoder reads some lines ahead
        line += error.object[: error.start].decode(encoding, "ignore").count("\n")
    return UsageError(
        f"{place_of(file, line) if line else file} is not text in data.encoding={encoding}: "
        f"{getattr(error, 'reason', error)}.\nSet data.encoding to the file's own, such as cp1252 "
        "or utf-16 (utf-16-le if it has no byte-order mark), or save it as UTF-8. If it is not "
        "text, move it out of the corpus."
    )


def _is_binary(head: bytes) -> bool:
    """Whether these bytes are not text in any 8, 16 or 32-bit encoding."""
    for encoding in "latin-1", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be":
        with contextlib.suppress(UnicodeError):
            if not _CONTROL_CHARACTER.search(codecs.getincrementaldecoder(encoding)().decode(head)):
                return False
    return True


def _decompressed(file: Path, raw: io.BufferedReader) -> Any:
    if module := COMPRESSIONS.get(file.suffix.lower()):
        return import_extra(module, f"Reading {file}", extra="data").open(raw, "rb")
    return raw


@contextlib.contextmanager
def _as_usage_errors(file: Path, encoding: str) -> Iterator[None]:
    """Turns what goes wrong in opening or decompressing a file into a `UsageError`."""
    try:
        yield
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


def _parsed(line: str, example: str, where: str) -> dict[str, Any]:
    shape = f"Each line must be one object, such as {example}."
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
        raise UsageError(
            f'{where} has {json_excerpt(text)} as its "{field}", which is not a string.'
        )
    remedy = "Set data.field to the one that holds the text."
    if field == "text" and ("messages" in row or "completion" in row):
        remedy = "Keep conversations in files of their own, and mix the two with data.path=[a,b]."
    raise UsageError(f'{where} has no "{field}" field, only {first_keys(row)}. {remedy}')
