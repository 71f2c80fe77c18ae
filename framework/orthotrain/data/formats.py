"""The files and folders of a corpus. Plain text is read here, and all else by plugins."""

import contextlib
import io
import json
import re
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any, ClassVar

from orthotrain.data.token_files import TokenFile
from orthotrain.errors import UsageError

Advance = Callable[[int], None]  # is told how many more of a file's bytes have been read
Document = Iterable[str]  # its text, in chunks of any size
Row = dict[str, Any]

_BYTE_ORDER_MARK = "\ufeff"
_SURROGATE = re.compile("[\ud800-\udfff]")  # JSON can spell one alone, which no tokenizer takes
_DESCRIPTION = re.compile(
    r"(readme|license)(\.\w+)?|citation\.(cff|bib)|dataset_(infos?|dict)\.json|_success",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class DataFormat:
    """How a kind of file is read. It gives one of the three functions, or a refusal."""

    name: str  # a part of the cache's key, so change it when the same file would read otherwise
    rows: Callable[["DataFile"], Generator[tuple[int, Row], None, None]] | None = None  # numbered
    tokens: Callable[["DataFile"], TokenFile] | None = None
    unpack: Callable[["DataFile", IO[bytes]], IO[bytes]] | None = None  # for a compression
    refusal: str = ""  # follows the file's name
    is_streamed: bool = False  # it is read through `DataFile`, and so may be compressed
    unit: str = "row"  # what a row's number counts
    hint: str = ""  # for a row that lacks its field


TEXT = DataFormat("text", is_streamed=True)


@dataclass(frozen=True, eq=False)
class DataFile:
    """One file, and the settings to read it with."""

    CHUNK: ClassVar[int] = 1 << 20  # characters in one read
    LONGEST_ROW: ClassVar[int] = 1 << 25  # characters

    path: Path
    format: DataFormat = TEXT
    compression: DataFormat | None = None
    encoding: str = "utf-8"
    bin_dtype: str | None = None
    vocab_size: int = 0  # of the tokenizer
    field: str | None = None  # if only this one is wanted of each row
    advance: Advance | None = None

    def __str__(self) -> str:
        return str(self.path)

    @property
    def unpacked(self) -> Path:
        """The name that it would have once it was decompressed."""
        return self.path.with_suffix("") if self.compression else self.path

    @property
    def suffix(self) -> str:
        """It is .jsonl for both a.jsonl and a.JSONL.gz."""
        return self.unpacked.suffix.lower()

    @property
    def is_data_set(self) -> bool:
        """Whether a program wrote it, unlike plain text, which a person may have named."""
        return bool(self.format.rows or self.format.tokens or self.compression)

    @property
    def is_description(self) -> bool:
        """Whether it may only describe a data set, as a README does."""
        return bool(_DESCRIPTION.fullmatch(self.path.name))

    @staticmethod
    def describe(files: Sequence["DataFile | Path"]) -> str:
        """The first file and the number of the others, for a message."""
        return str(files[0]) + (f" and {len(files) - 1:,} more" if files[1:] else "")

    def place(self, number: int) -> str:
        """Names a row in a message, as in "a.jsonl, line 3" or "a.parquet, row 3"."""
        return f"{self}, {self.format.unit} {number}"

    def refuse_unreadable(self) -> None:
        if refusal := self.format.refusal or (self.compression or TEXT).refusal:
            raise UsageError(f"{self} {refusal}")
        if self.compression and not self.format.is_streamed:
            raise UsageError(
                f"{self} is compressed, but a {self.suffix} is read in place. Unpack it first."
            )

    def documents(self, field: str) -> Iterator[Document]:
        """A text as one document, or else the `field` of each row."""
        if not self.format.rows:
            yield self.chunks()
            return
        for number, row in self.format.rows(replace(self, field=field)):
            if not isinstance(text := row.get(field), str):
                raise UsageError(f"{self.place(number)} {self._why_no_text(row, field)}")
            if not text.isascii() and (half := _SURROGATE.search(text)):
                where = self.place(number)
                raise UsageError(f"{where} holds {half[0]!a}, which is half of a character.")
            yield [text]

    @contextlib.contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        """Its bytes, after any decompression. Reading them moves the progress bar."""
        unpack = self.compression and self.compression.unpack
        try:
            with io.BufferedReader(_Watched(self.path, self.advance), 1 << 16) as stream:
                yield unpack(self, stream) if unpack else stream
        except OSError as error:
            raise UsageError(f"{self} can't be read: {error.strerror}.") from error

    def chunks(self) -> Iterator[str]:
        """Its text in chunks, with LF for every line end."""
        with self._decoded(None) as text:
            try:
                chunk = text.read(self.CHUNK + 1).removeprefix(_BYTE_ORDER_MARK)
                while chunk:
                    yield _without_nul(chunk)
                    chunk = text.read(self.CHUNK)
            except UnicodeError as error:
                raise self._not_text(str(self), error) from error

    def lines(self, newline: str | None = None) -> Iterator[str]:
        """Its lines, with their ends. `newline` is as for the built-in `open`."""
        with self._decoded(newline) as text:
            number = 1
            try:
                while line := text.readline(self.LONGEST_ROW):
                    if len(line) == self.LONGEST_ROW:
                        raise self.too_long(number)
                    yield _without_nul(line if number > 1 else line.removeprefix(_BYTE_ORDER_MARK))
                    number += 1
            except UnicodeError as error:
                if isinstance(error, UnicodeDecodeError):  # the decoder reads some lines ahead
                    before = error.object[: error.start].decode(self.encoding, "ignore")
                    number += before.count("\n")
                raise self._not_text(self.place(number), error) from error

    def too_long(self, number: int) -> UsageError:
        return UsageError(
            f"{self.place(number)} is past the limit of {self.LONGEST_ROW:,} characters for a row. "
            "A text file can hold a document of any size."
        )

    @contextlib.contextmanager
    def _decoded(self, newline: str | None) -> Iterator[IO[str]]:
        with self.open() as stream:
            try:
                text = io.TextIOWrapper(stream, self.encoding, newline=newline)
            except LookupError as error:
                raise UsageError(
                    f"data.encoding={self.encoding} is not a text encoding. Use one such as utf-8 "
                    "or cp1252."
                ) from error
            yield text

    def _not_text(self, where: str, error: UnicodeError) -> UsageError:
        return UsageError(
            f"{where} is not text in data.encoding={self.encoding}: "
            f"{getattr(error, 'reason', error)}.\n"
            "Set data.encoding to the file's own, such as cp1252 or utf-16 (utf-16-le if it has no "
            "byte-order mark), or save it as UTF-8. If it is not text, end its name with its "
            "format, such as .gz, .parquet or .bin, or move it out of the corpus."
        )

    def _why_no_text(self, row: Row, field: str) -> str:
        if field in row:
            value = json.dumps(row[field], default=repr, skipkeys=True)[:40]
            return f'has {value} as its "{field}", which is not a string.'
        remedy = (
            "Set data.field to the one that holds the text, or for a question and its answer, call "
            f'them "prompt" and "completion". {self.format.hint}'
        )
        if field == "text" and ("messages" in row or "completion" in row):
            remedy = "Keep conversations in files of their own, and mix them with data.path=[a,b]."
        return f'has no "{field}" field, only {[key[:40] for key in row][:8]}. {remedy.strip()}'


@dataclass(frozen=True)
class DataFolder:
    """A folder of a corpus, for a plugin to divide into files to train and to validate on."""

    path: Path
    setting: str  # that names it: data.path, data.val_path, or eval's --data
    file_at: Callable[[Path], DataFile]
    held_out: set[Path]  # the resolved files of `data.val_path`, which are never trained on
    splits_by_name: bool
    release: str | None  # that began the run, if it read its data by older rules


class _Watched(io.FileIO):
    def __init__(self, path: Path, advance: Advance | None) -> None:
        super().__init__(path)
        self.advance = advance

    def readinto(self, buffer: Any) -> int | None:
        count = super().readinto(buffer)
        if count and self.advance:
            self.advance(count)
        return count


def _without_nul(text: str) -> str:
    if "\0" in text:  # as binary data and UTF-16 do, which may well decode as UTF-8
        raise UnicodeError("it holds NUL characters")
    return text
