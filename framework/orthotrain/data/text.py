"""Reads text files and JSON Lines as documents, a chunk at a time."""

import contextlib
import json
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TextIO

from orthotrain.errors import UsageError

Document = Iterable[str]  # its text, in chunks of any size

CHUNK = 1 << 20  # characters in one read
LONGEST_JSON_LINE = 1 << 25  # characters
TOKEN_SUFFIXES = ".bin", ".npy"

_JSON_SUFFIXES = ".jsonl", ".ndjson", ".json"
_PACKED_SUFFIXES = ".gz", ".bz2", ".xz", ".zst", ".zip", ".tar", ".parquet", ".arrow", ".npz"
_CLUTTER = "Thumbs.db", "desktop.ini", "__MACOSX", "__pycache__"
_OUTPUT_MARKS = (  # a folder with all of one row is a run's or a sweep's
    ("config.json", "result.json"),
    (".hydra",),
    ("multirun.yaml",),
    ("optimization_results.yaml",),
)
_BYTE_ORDER_MARK = "\ufeff"


def text_files(path: Path) -> list[Path]:
    """The file itself, or all under a folder but hidden files and runs, in order of name."""
    files = list(_walk(path)) if path.is_dir() else [path]
    if not files:
        raise UsageError(
            f"data.path={path} is an empty folder, or holds only hidden files and runs."
        )
    for file in files:
        if not file.is_file():
            raise UsageError(f"{file} is a broken link, a pipe or a device. Use a regular file.")
        if file.suffix.lower() in _PACKED_SUFFIXES:
            raise UsageError(f"{file} is a packed format. Unpack it to text or JSON Lines first.")
        if file.suffix.lower() in TOKEN_SUFFIXES:
            raise UsageError(
                f"{file} holds tokens, but data.path={path} is read as a folder of text. "
                "Name that file itself, or a folder with both train.bin and val.bin."
            )
    return files


def read_documents(
    files: Iterable[Path], encoding: str, advance: Callable[[int], None]
) -> Iterator[tuple[Path, Document]]:
    """Each text file, and each line of JSON Lines. `advance` hears how many bytes were read."""
    for file in files:
        if file.suffix.lower() in _JSON_SUFFIXES:
            lines = _read(file, encoding, advance, lambda text: text.readline(LONGEST_JSON_LINE))
            for number, line in enumerate(lines, start=1):
                if line.strip():
                    yield file, [_text_field(line, f"{file}, line {number}")]
        else:
            yield file, _read(file, encoding, advance, lambda text: text.read(CHUNK))


def _walk(folder: Path) -> Iterator[Path]:
    # Names sort as bytes, so that the order is the same in every locale.
    for entry in sorted(folder.iterdir(), key=lambda entry: os.fsencode(entry.name)):
        if entry.name.startswith(".") or entry.name in _CLUTTER:
            continue
        if not entry.is_dir():
            yield entry
            continue
        is_loop = entry.is_symlink() and folder.resolve().is_relative_to(entry.resolve())
        is_output = any(all((entry / name).exists() for name in row) for row in _OUTPUT_MARKS)
        if not (is_loop or is_output):
            yield from _walk(entry)


def _read(
    file: Path, encoding: str, advance: Callable[[int], None], take: Callable[[TextIO], str]
) -> Iterator[str]:
    with _explained(file, encoding), file.open(encoding=encoding) as text:
        done = 0
        while chunk := take(text):
            if "\0" in chunk:  # as UTF-16 with no byte-order mark does, which decodes as UTF-8
                raise UnicodeError("it holds NUL characters")
            yield chunk if done else chunk.removeprefix(_BYTE_ORDER_MARK)
            position = os.lseek(text.fileno(), 0, os.SEEK_CUR)  # in bytes, unlike text.tell()
            advance(position - done)
            done = position


@contextlib.contextmanager
def _explained(file: Path, encoding: str) -> Iterator[None]:
    try:
        yield
    except UnicodeError as error:
        raise UsageError(
            f"{file} is not text in data.encoding={encoding}: {getattr(error, 'reason', error)}.\n"
            "Set data.encoding to the file's own, such as cp1252 or utf-16 (utf-16-le if it has "
            "no byte-order mark), or save it as UTF-8."
        ) from error
    except LookupError as error:
        raise UsageError(
            f"data.encoding={encoding} is not a text encoding. Use one such as utf-8 or cp1252."
        ) from error
    except OSError as error:
        raise UsageError(f"{file} can't be read: {error.strerror}.") from error


def _text_field(line: str, where: str) -> str:
    shape = 'Each line must be one object, such as {"text": "..."}.'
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
    if "text" not in record:
        raise UsageError(f'{where} has no "text" field, only {list(record)[:8]}. {shape}')
    text = record["text"]
    if not isinstance(text, str):
        raise UsageError(f'{where} has {json.dumps(text)[:40]} as its "text", which is no string.')
    try:
        text.encode()
    except UnicodeEncodeError as error:
        half = ascii(text[error.start])
        raise UsageError(f"{where} holds {half}, which is half of a character.") from error
    return text
