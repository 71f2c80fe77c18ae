"""Files of token ids, mapped into memory and never read whole."""

import hashlib
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from orthotrain.data.progress import byte_progress
from orthotrain.errors import UsageError

TokenFile = np.memmap[Any, np.dtype[np.integer[Any]]]

_BLOCK = 1 << 22  # tokens; part of what a digest means, so checkpoints depend on it
_ID_LIMIT = 1 << 31


class Summary(NamedTuple):
    largest: int  # id
    digest: str  # of the ids, whichever integer type holds them


def map_tokens(file: Path, bin_dtype: str) -> TokenFile:
    """A .npy of integers, or a bare .bin of little-endian `bin_dtype`."""
    size = file.stat().st_size
    if size == 0:
        raise UsageError(f"{file} is empty.")
    if file.suffix.lower() == ".npy":
        return _map_npy(file)
    dtype = np.dtype(bin_dtype).newbyteorder("<")
    if size % dtype.itemsize:
        raise UsageError(
            f"{file} has {size:,} bytes, which is no whole number of {bin_dtype} ids. "
            "It is cut short, or data.bin_dtype must name another type."
        )
    return np.memmap(file, dtype, mode="r")


def refuse_wider_ids(file: Path, tokens: TokenFile) -> None:
    """Read as a narrower type, ids would train without a fault, on half zeros or more."""
    head = tokens[:4096].tobytes()
    wide = np.frombuffer(head, "<u8", len(head) // 8)
    if len(wide) >= 16 and 0 < wide.max() < 1 << 32:
        raise UsageError(
            f"{file} seems to hold 64-bit ids: the last 4 of every 8 bytes are zero. "
            f"Set data.bin_dtype=int64, or data.bin_dtype={tokens.dtype.name} if that is right."
        )
    low, high = tokens[0:4096:2], tokens[1:4096:2]
    # Vocabularies end before 4 × 2¹⁶.
    if tokens.itemsize == 2 and len(high) >= 16 and high.max() < 4 <= np.median(low):
        raise UsageError(
            f"{file} seems to hold 32-bit ids: read as uint16, every second one is below 4. "
            "Set data.bin_dtype=uint32, or data.bin_dtype=uint16 if that is right."
        )


def summarize(file: Path, tokens: TokenFile) -> Summary:
    digest, largest = hashlib.sha256(), 0
    # Plain reads: a pass through the map would leave the whole file in our resident set.
    with (
        file.open("rb") as stream,
        byte_progress("Checking token ids", tokens.nbytes) as advance,
    ):
        stream.seek(tokens.offset)
        for start in range(0, len(tokens), _BLOCK):
            block = np.fromfile(stream, tokens.dtype, min(_BLOCK, len(tokens) - start))
            low, high = int(block.min()), int(block.max())
            if low < 0 or high >= _ID_LIMIT:
                wrong = low if low < 0 else high
                raise UsageError(f"{file} holds the token id {wrong}: ids go from 0 to 2**31 - 1.")
            digest.update(block.astype(np.min_scalar_type(high).newbyteorder("<")).data)
            largest = max(largest, high)
            advance(block.nbytes)
    return Summary(largest, digest.hexdigest())


def _map_npy(file: Path) -> TokenFile:
    try:
        array: TokenFile = np.lib.format.open_memmap(file, mode="r")
    except (ValueError, EOFError) as error:
        raise UsageError(f"{file} is not a whole .npy array of token ids: {error}.") from error
    if array.dtype.kind not in "iu":
        raise UsageError(f"{file} holds {array.dtype}, but token ids must be integers.")
    if array.size == 0:
        raise UsageError(f"{file} is empty.")
    if not array.flags.c_contiguous:
        raise UsageError(f"{file} is in Fortran order. Save it as np.ascontiguousarray(tokens).")
    return np.memmap(file, array.dtype, mode="r", offset=array.offset, shape=array.size)
