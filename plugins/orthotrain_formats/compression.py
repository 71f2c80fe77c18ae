"""Decompresses a file as it is read, and refuses one that grows too much."""

import io
from typing import IO, Any

from orthotrain import DataFile, UsageError, import_extra

MOST_GROWTH = 200  # how many times a file may grow as it is unpacked. Real text grows 3 to 10.
_FREE_BYTES = 1 << 24  # unpacked, before that limit applies
_LOOK_AHEAD = 1 << 19  # compressed bytes


def unpack(module: str, file: DataFile, packed: IO[bytes]) -> IO[bytes]:
    """`module` is one whose `open` decompresses the file."""
    library = import_extra(module, f"Reading {file}", extra="data")
    with file.path.open("rb") as again:  # look ahead, since unpacking is faster than parsing
        ahead = _Unpacked(file, again, library)
        while again.tell() < _LOOK_AHEAD and ahead.read(1 << 16):
            pass
    return io.BufferedReader(_Unpacked(file, packed, library), 1 << 16)


class _Unpacked(io.RawIOBase):
    def __init__(self, file: DataFile, packed: IO[bytes], library: Any) -> None:
        self.file, self.packed, self.stream = file, packed, library.open(packed, "rb")
        self.size = 0  # of the bytes unpacked so far

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        try:
            count: int = self.stream.readinto(buffer)
        except Exception as error:  # each decompressor has errors of its own
            raise damaged(self.file, error) from error
        self.size += count
        limit_growth(self.file, self.packed.tell(), self.size - _FREE_BYTES)
        return count


def limit_growth(file: DataFile, packed: int, unpacked: int) -> None:
    if unpacked > MOST_GROWTH * packed:
        raise UsageError(
            f"{file} grows more than {MOST_GROWTH}-fold as it is unpacked, which is the limit, "
            "since it could fill the disk.\nIf that is what it should hold, unpack it first."
        )


def damaged(file: DataFile, error: Exception) -> UsageError:
    return UsageError(
        f"{file} is damaged, cut short, or not the {file.path.suffix} that its name says: {error}"
    )
