"""Rows that are written as text: JSON Lines, JSON and CSV. None is ever read whole."""

import csv
import json
import re
from collections.abc import Generator, Iterator
from typing import Any

from orthotrain import DataFile, UsageError

Row = dict[str, Any]
Rows = Generator[tuple[int, Row], None, None]  # each with the number of its line or row

JSON = json.JSONDecoder(strict=False)  # which allows a tab or a line end inside a string
_NOT_SPACE = re.compile(r"\S")
_ONE_OBJECT = 'Each row must be one object, such as {"messages": [...]} or {"text": "..."}.'


def json_lines(file: DataFile) -> Rows:
    for number, line in enumerate(file.lines(), start=1):
        if not line.strip():
            continue
        try:
            row = JSON.decode(line)
        except (ValueError, RecursionError) as error:  # also a huge number, or deep nesting
            row = error
        if not isinstance(row, dict):
            remedy = "If the whole file is one array, end its name with .json."
            raise _not_a_row(file.place(number), row, remedy if line[0] == "[" else "")
        yield number, row


def json_rows(file: DataFile) -> Rows:
    yield from enumerate(_JsonFile(file), start=1)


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

    def __init__(self, file: DataFile) -> None:
        self.file, self.chunks = file, file.chunks()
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
                        f"{self.file.place(self.rows)} is followed by neither a comma nor the "
                        "] that ends the array. The file is damaged or cut short."
                    )

    def _row(self) -> Row:
        self.rows += 1
        self._peek()
        while True:
            try:
                row, self.position = JSON.raw_decode(self.text, self.position)
            except json.JSONDecodeError as error:
                row = error
                # The row may only be cut off by the end of a chunk, as in `{"a": fal`.
                if error.msg.startswith("Unterminated") or error.pos > len(self.text) - 16:
                    if len(self.text) - self.position >= self.file.LONGEST_ROW:
                        raise self.file.too_long(self.rows) from None
                    if self._read_more():
                        continue
            except (ValueError, RecursionError) as error:
                row = error
            if not isinstance(row, dict):
                raise _not_a_row(self.file.place(self.rows), row)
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


def csv_rows(separator: str, file: DataFile) -> Rows:
    csv.field_size_limit(max(csv.field_size_limit(), file.LONGEST_ROW))
    reader = csv.reader(file.lines(newline=""), delimiter=separator, strict=True)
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
        where = file.place(number)
        raise UsageError(f"{where} can't be read: {error}. {csv_shape(separator)}") from error


def csv_shape(separator: str) -> str:
    return (
        f"The first line must name its columns, with {separator!r} between them. A cell that holds "
        "that, a line end or a quote goes in double quotes, with its own quotes doubled."
    )
