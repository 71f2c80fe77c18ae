"""Locks and tensor files that behave alike on any file system."""

import errno
import fcntl
import json
import math
import os
import secrets
import tempfile
import zlib
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

import torch
from filelock import BaseFileLock, FileLock, SoftFileLease
from safetensors import deserialize
from safetensors.torch import save
from torch import Tensor

from orthotrain.errors import UsageError
from orthotrain.system.lazy_tensors import LazyTensors

LEASE_SECONDS = 20.0
PIECE = 1 << 23  # bytes; malloc reuses so small a block, where a larger one would get new pages


def lock_on(path: Path) -> BaseFileLock:
    """A lock that is free once its holder dies: the system's, or a lease where a mount has none."""
    try:
        with tempfile.TemporaryFile(dir=path.parent) as probe:
            fcntl.flock(probe.fileno(), fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        if error.errno in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
            return SoftFileLease(path.with_name(f"{path.name}.held"), lease_duration=LEASE_SECONDS)
    return FileLock(path)


def seconds_to_wait(lock: BaseFileLock) -> float:
    """How long it takes to be sure that a lock's holder is alive, and not just passing through.

    A lease from another machine lapses only for a process that has watched it go unrenewed.
    """
    return 1 + (lock.lease_duration if isinstance(lock, SoftFileLease) else 0)


def save_tensors(
    tensors: Mapping[str, Tensor], path: Path, metadata: dict[str, str] | None = None
) -> int:
    """Write a safetensors file, and return its CRC-32. Tensors may be on a GPU, or share memory.

    The library would first need them all on the host. Here each piece is fetched and summed while
    the one before is written, and those of a `LazyTensors` are read one at a time.
    """
    require_utf8(path)
    draft = path.with_name(f".tensors-{secrets.token_hex(4)}")  # the tensors may come from `path`
    checksum, written = 0, None
    try:
        with draft.open("xb") as file, ThreadPoolExecutor(1) as writer:
            for piece in _pieces(LazyTensors.of(tensors), metadata):
                checksum = zlib.crc32(piece, checksum)
                if written:
                    written.result()
                written = writer.submit(file.write, piece)
            assert written
            written.result()
        draft.replace(path)
    except BaseException:
        draft.unlink(missing_ok=True)
        raise
    return checksum


def _pieces(tensors: LazyTensors, metadata: dict[str, str] | None) -> Iterator[Any]:
    """The header's length, the header, and the values. The widest go first, so all are aligned."""
    described = {name: tensors.described(name) for name in tensors}
    names = sorted(tensors, key=lambda name: (-described[name][1].itemsize, name))
    header: dict[str, Any] = {"__metadata__": metadata} if metadata else {}
    end = 0
    for name in names:
        shape, dtype = described[name]
        offsets = [end, end := end + math.prod(shape) * dtype.itemsize]
        header[name] = {"dtype": _name_of(dtype), "shape": shape, "data_offsets": offsets}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    yield len(text).to_bytes(8, "little") + text
    for name in names:
        x = tensors[name].detach()
        if (x.shape, x.dtype) != described[name]:
            raise ValueError(f"{name} is {x.shape, x.dtype}, but described as {described[name]}.")
        flat = x.resolve_conj().resolve_neg().contiguous().as_strided([x.numel()], [1])
        for piece in flat.view(torch.uint8).split(PIECE) if x.numel() else ():
            yield piece.cpu().numpy().data


@cache
def _name_of(dtype: torch.dtype) -> str:
    """As the library spells it, which also refuses one that the format lacks."""
    [(_, described)] = deserialize(save({"x": torch.empty(1, dtype=dtype)}))
    return str(described["dtype"])


def file_checksum(path: Path) -> int:
    """Its CRC-32, from pieces that are summed side by side."""

    def of_piece(start: int) -> tuple[int, int]:
        piece = os.pread(file.fileno(), min(PIECE, size - start), start)
        return zlib.crc32(piece), len(piece)

    checksum, size, cores = 0, path.stat().st_size, len(os.sched_getaffinity(0))
    with path.open("rb") as file, ThreadPoolExecutor(min(cores, 16)) as pool:
        for own, length in pool.map(of_piece, range(0, size, PIECE)):
            checksum = _product(checksum, _shift(8 * length)) ^ own
    return checksum


# A CRC-32 is a polynomial over the bits, modulo this one, with x**0 in its highest bit. That of two
# pieces is the first's times x**(the second's bits), plus the second's.
_MODULUS = 0xEDB88320


def _product(a: int, b: int) -> int:
    product = 0
    for bit in reversed(range(32)):
        product ^= b * (a >> bit & 1)
        b = b >> 1 ^ _MODULUS * (b & 1)
    return product


@lru_cache(maxsize=64)
def _shift(bits: int) -> int:
    """x**bits."""
    if bits < 32:
        return 1 << 31 - bits
    half = _shift(bits // 2)
    return _product(_product(half, half), _shift(bits % 2))


def require_utf8(path: Path) -> None:
    try:
        str(path).encode()
    except UnicodeError as error:
        raise UsageError(f"{path} isn't named in UTF-8, which safetensors needs.") from error
