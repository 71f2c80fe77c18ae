"""Files of token ids, which are read where they are and never whole."""

import contextlib
import hashlib
import os
from bisect import bisect_right
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from orthotrain.errors import RunFailed, UsageError
from orthotrain.system.terminal import byte_progress
from orthotrain.tokenizer import IdTokenizer, Tokenizer, Tokens

_BLOCK = 1 << 22  # tokens. Changing it changes every digest, which checkpoints compare.
_ID_LIMIT = 1 << 31


class Summary(NamedTuple):
    """What a pass over some tokens found."""

    largest: int  # the largest id
    digest: str  # of the ids alone, whatever their integer type or their division into files
    largest_in: str = ""  # the file with the largest id, if there are several
    dropped: str = ""  # describes the characters of the text that got no token
    stop_ids: Sequence[int] = ()  # at which a model that learned from these tokens has finished


class TokenTable(NamedTuple):
    """What a file beside some ids says of the vocabulary that they were made with."""

    path: Path
    characters: str  # in the order of their ids. It is empty if the tokens aren't characters.
    sizes: Container[int]  # that the vocabulary may have

    def fits(self, tokenizer: Tokenizer) -> bool:
        if isinstance(tokenizer, IdTokenizer):  # whose own may be unknown, or fewer
            return all(x == y for x, y in zip(self.characters, tokenizer.characters, strict=False))
        if not self.characters:
            return tokenizer.vocab_size in self.sizes
        return all(tokenizer.decode([token]) == x for token, x in enumerate(self.characters))


@dataclass(frozen=True)
class TokenFile:
    """Ids that lie end to end in a file."""

    path: Path
    dtype: np.dtype[Any]
    offset: int  # bytes before the first id
    count: int
    modified: int  # in nanoseconds, when it was opened
    table: TokenTable | None = None

    @classmethod
    def open(
        cls, path: Path, dtype: DTypeLike, offset: int = 0, *, table: TokenTable | None = None
    ) -> "TokenFile":
        """The ids from the byte `offset` to the end of the file."""
        stat, kind = path.stat(), np.dtype(dtype)
        count, spare = divmod(stat.st_size - offset, kind.itemsize)
        if spare:
            raise UsageError(
                f"{path} has {stat.st_size:,} bytes, which is not a whole number of {kind} ids. "
                "It is cut short, or data.bin_dtype must name another type, such as uint8."
            )
        if count <= 0:
            raise UsageError(f"{path} is empty.")
        return cls(path.absolute(), kind, offset, count, stat.st_mtime_ns, table)

    def mapped(self) -> Tokens:
        return np.memmap(self.path, self.dtype, mode="r", offset=self.offset, shape=self.count)

    def check_unchanged(self) -> None:
        """Stop if the file was rewritten. Deleting it is harmless, as its map stays valid."""
        with contextlib.suppress(OSError):
            stat = self.path.stat()
            is_short = stat.st_size < self.offset + self.count * self.dtype.itemsize
            if is_short or stat.st_mtime_ns != self.modified:
                raise RunFailed(f"{self.path} has changed since the run opened it.")

    def read(self, start: int, stop: int) -> Tokens:
        size = self.dtype.itemsize
        try:
            with self.path.open("rb") as stream:
                stream.seek(self.offset + start * size)
                content = stream.read((stop - start) * size)
                modified = os.fstat(stream.fileno()).st_mtime_ns
        except OSError as error:
            raise RunFailed(f"{self.path} can't be read any more: {error.strerror}.") from error
        if modified != self.modified or len(content) != (stop - start) * size:
            raise RunFailed(f"{self.path} has changed since the run opened it.")
        return np.frombuffer(content, self.dtype)


@dataclass(frozen=True)
class Shards:
    """Token files, end to end. A slice is another view of them, which `np.asarray` reads.

    They aren't mapped, since each map holds its file open and a corpus may have thousands.
    """

    files: list[TokenFile]
    starts: list[int]  # of each file, among all the tokens
    span: range

    @classmethod
    def of(cls, files: list[TokenFile]) -> "Shards":
        *starts, total = accumulate((file.count for file in files), initial=0)
        return cls(files, starts, range(total))

    def __len__(self) -> int:
        return len(self.span)

    def __getitem__(self, part: slice) -> "Shards":
        return replace(self, span=self.span[part])

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Tokens:
        pieces = [ids for _, ids in self.pieces()] or [np.empty(0, np.int64)]
        return np.concatenate(pieces, dtype=dtype or np.int64, casting="unsafe")

    def pieces(self) -> Iterator[tuple[Path, Tokens]]:
        position = self.span.start
        while position < self.span.stop:
            index = bisect_right(self.starts, position) - 1
            file, first = self.files[index], self.starts[index]
            stop = min(self.span.stop, first + file.count)
            yield file.path, file.read(position - first, stop - first)
            position = stop


def summarize(files: list[TokenFile]) -> Summary:
    """Checks and hashes the ids. It avoids memory maps, which would keep every page resident."""
    shards, digest, largest, largest_in = Shards.of(files), hashlib.sha256(), -1, ""
    size = sum(file.count * file.dtype.itemsize for file in files)
    with byte_progress("Checking token ids", size) as advance:
        for start in range(0, len(shards), _BLOCK):
            block, highest = list(shards[start : start + _BLOCK].pieces()), 0
            for file, ids in block:
                low, high = int(ids.min()), int(ids.max())
                if low < 0 or high >= _ID_LIMIT:
                    wrong = low if low < 0 else high
                    raise UsageError(
                        f"{file} holds the token id {wrong}: ids go from 0 to 2**31 - 1."
                    )
                if high > largest:
                    largest, largest_in = high, str(file)
                highest = max(highest, high)
            for _, ids in block:
                digest.update(ids.astype(np.min_scalar_type(highest).newbyteorder("<")).data)
                advance(ids.nbytes)
    return Summary(largest, digest.hexdigest(), largest_in if len(files) > 1 else "")


def document_starts(files: list[TokenFile], end: int, start: int | None) -> Iterator[Tokens]:
    """Where documents begin: at the first token, after each `end`, and at each `start`."""
    shards, closed = Shards.of(files), True
    with byte_progress("Finding documents", sum(x.count * x.dtype.itemsize for x in files)) as step:
        position = 0
        for first in range(0, len(shards), _BLOCK):
            for _, ids in shards[first : first + _BLOCK].pieces():
                opens = np.concatenate(([closed], ids[:-1] == end))
                if start not in (None, end):
                    opens |= ids == start
                yield position + np.flatnonzero(opens)
                position, closed = position + len(ids), ids[-1] == end
                step(ids.nbytes)
