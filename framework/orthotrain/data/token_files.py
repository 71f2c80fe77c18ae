"""Files of token ids, which are read where they are and never whole."""

import contextlib
import hashlib
import os
import pickletools
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from orthotrain.errors import RunFailed, UsageError
from orthotrain.system.terminal import byte_progress
from orthotrain.tokenizer import IdTokenizer, Tokenizer, Tokens

_BLOCK = 1 << 22  # tokens. Changing it changes every digest, which checkpoints compare.
_ID_LIMIT = 1 << 31

# llm.c starts a file with 256 int32s: a magic number, a version, and the number of tokens.
_HEADER_BYTES = 1024
_HEADER_TYPES = {20240520: "uint16", 20240801: "uint32"}
_OTHER_MAGIC = {20240522: "multiple-choice questions", 20240328: "a tokenizer", 20240326: "a model"}


class Summary(NamedTuple):
    """What a pass over some tokens found."""

    largest: int  # the largest id
    digest: str  # of the ids alone, whatever their integer type or their division into files
    largest_in: str = ""  # the file with the largest id, if there are several
    dropped: str = ""  # describes the characters of the text that got no token
    stop_ids: Sequence[int] = ()  # at which a model that learned from these tokens has finished


@dataclass(frozen=True)
class TokenFile:
    path: Path
    dtype: np.dtype[Any]
    offset: int  # bytes before the first id
    count: int
    modified: int  # in nanoseconds, when it was opened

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


def open_raw(file: Path, dtype: str, offset: int = 0) -> TokenFile:
    """Little-endian ids of `dtype`, from `offset` to the end of the file."""
    stat, kind = file.stat(), np.dtype(dtype).newbyteorder("<")
    count, spare = divmod(stat.st_size - offset, kind.itemsize)
    if spare:
        raise UsageError(
            f"{file} has {stat.st_size:,} bytes, which is not a whole number of {dtype} ids. "
            "It is cut short, or data.bin_dtype must name another type, such as uint8."
        )
    if count <= 0:
        raise UsageError(f"{file} is empty.")
    return TokenFile(file.absolute(), kind, offset, count, stat.st_mtime_ns)


def open_bin(file: Path, named: str | None, assumed: str) -> TokenFile:
    """A .bin in the type that its header gives, or else `data.bin_dtype`, or else `assumed`."""
    with file.open("rb") as stream:
        head = stream.read(1 << 16)
    magic, _, count = np.frombuffer(head[:12].ljust(12, b"\0"), "<i4").tolist()
    if dtype := _HEADER_TYPES.get(magic):
        if named and np.dtype(named).itemsize != np.dtype(dtype).itemsize:
            raise UsageError(
                f"{file} has llm.c's header for {dtype} ids, but data.bin_dtype={named}. "
                "Leave data.bin_dtype unset."
            )
        size, expected = file.stat().st_size, _HEADER_BYTES + count * np.dtype(dtype).itemsize
        if size != expected:
            raise UsageError(
                f"{file} has llm.c's header for {count:,} {dtype} ids, which makes {expected:,} "
                f"bytes, but it has {size:,}. It is cut short or damaged."
            )
        return open_raw(file, dtype, _HEADER_BYTES)
    if magic in _OTHER_MAGIC:
        raise UsageError(f"{file} has llm.c's header for {_OTHER_MAGIC[magic]}, not for tokens.")
    if head.startswith((b"PK\x03\x04", b"\x93NUMPY")):
        raise UsageError(
            f"{file} has the header of torch.save or np.save, but a .bin holds bare ids. "
            "Save them with np.save, under a name that ends with .npy."
        )
    if not named:
        _refuse_other_width(file, head, assumed)
    return open_raw(file, named or assumed)


def open_npy(file: Path, *, whole: bool = True) -> TokenFile:
    """Its first array, which with `whole` must be all that the file holds."""
    if file.stat().st_size == 0:
        raise UsageError(f"{file} is empty.")
    try:
        array = np.lib.format.open_memmap(file, mode="r")
    except OSError:
        raise
    except Exception as error:  # NumPy parses the header as Python, which can fail in many ways
        raise UsageError(f"{file} is not a whole .npy array of token ids: {error}.") from error
    if array.dtype.kind not in "iu":
        raise UsageError(f"{file} holds {array.dtype}, but token ids must be integers.")
    if array.size == 0:
        raise UsageError(f"{file} is empty.")
    if not array.flags.c_contiguous:
        raise UsageError(f"{file} is in Fortran order. Save it as np.ascontiguousarray(tokens).")
    stat = file.stat()
    if whole and (spare := stat.st_size - array.offset - array.nbytes):
        raise UsageError(
            f"{file} has {spare:,} bytes after its array. Save each array in a file of its own."
        )
    return TokenFile(file.absolute(), array.dtype, array.offset, array.size, stat.st_mtime_ns)


def fits_nanogpt_table(table: Path, tokenizer: Tokenizer) -> bool:
    """Whether a meta.pkl numbers characters as the tokenizer does, or with none, has its size."""
    characters = nanogpt_characters(table)
    if isinstance(tokenizer, IdTokenizer):  # whose own may be unknown, or fewer
        return all(x == y for x, y in zip(characters, tokenizer.characters, strict=False))
    if not characters:
        return tokenizer.vocab_size in _constants(table)
    return all(tokenizer.decode([token]) == one for token, one in enumerate(characters))


def nanogpt_characters(table: Path) -> str:
    """The characters of a meta.pkl, in the order of their ids."""
    return "".join(
        dict.fromkeys(x for x in _constants(table) if isinstance(x, str) and len(x) == 1)
    )


def _constants(pickled: Path) -> list[object]:
    """Loading a pickle can run code, so this only lists the constants in it."""
    try:
        return [value for _, value, _ in pickletools.genops(pickled.read_bytes())]
    except ValueError:
        return []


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


def _refuse_other_width(file: Path, head: bytes, assumed: str) -> None:
    """Refuse ids that look wider or narrower than `assumed`, which would train as nonsense."""

    def refuse(bits: int, dtype: str, sign: str) -> UsageError:
        return UsageError(
            f"{file} seems to hold {bits}-bit ids: {sign}. "
            f"Set data.bin_dtype={dtype}, or data.bin_dtype={assumed} if that is right."
        )

    wide = np.frombuffer(head, "<u8", len(head) // 8)
    if len(wide) >= 16 and 0 < wide.max() < 1 << 32:
        raise refuse(64, "int64", "the last 4 of every 8 bytes are zero")
    low, high = np.frombuffer(head, "<u2", len(head) // 4 * 2).reshape(-1, 2).T
    if assumed == "uint16" and len(high) >= 16:
        top = int(high.max())  # below 16 for 32-bit ids, since vocabularies end before 16 × 2¹⁶
        if (top < 16 and np.median(low) > 4 * top) or top == 0 < low.max():
            raise refuse(32, "uint32", f"read as uint16, every second one is below {top + 1}")
    if len(head) >= 256 and _bytes_are_alike(head):
        raise refuse(8, "uint8", "its odd and its even bytes are alike")


def _bytes_are_alike(head: bytes) -> bool:
    """Whether the even and the odd bytes have like distributions, as 8-bit ids do.

    In wider ids, the low byte takes nearly every value, or other values than the high byte.
    """
    values = np.frombuffer(head, np.uint8, len(head) // 2 * 2).reshape(-1, 2)
    even, odd = (np.bincount(column, minlength=256) for column in values.T)
    used = np.count_nonzero(even + odd)
    is_text = np.isin(values, [9, 10, 13, *range(32, 127)]).all()
    distance = np.abs(even - odd).sum() / (2 * len(values))  # 0 if alike, and 1 if disjoint
    chance = np.sqrt(used / len(values))  # about twice what sampling alone gives
    return bool(is_text or (1 < used < min(192, len(values) / 2) and distance < 0.1 + chance))
