"""Files of token ids: NumPy's .npy, and the .bin of nanoGPT and of llm.c."""

import pickletools
from pathlib import Path

import numpy as np

from orthotrain import DataFile, TokenFile, TokenTable, UsageError

# llm.c starts a file with 256 int32s: a magic number, a version, and the number of tokens.
_HEADER_BYTES = 1024
_HEADER_TYPES = {20240520: "uint16", 20240801: "uint32"}
_OTHER_MAGIC = {20240522: "multiple-choice questions", 20240328: "a tokenizer", 20240326: "a model"}


def open_bin(source: DataFile) -> TokenFile:
    """A .bin in the type that its header gives, or `data.bin_dtype`, or the vocabulary needs."""
    file, named = source.path, source.bin_dtype
    assumed = "uint16" if source.vocab_size <= 1 << 16 else "uint32"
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
        return TokenFile.open(file, dtype, _HEADER_BYTES, table=_table_beside(file))
    if magic in _OTHER_MAGIC:
        raise UsageError(f"{file} has llm.c's header for {_OTHER_MAGIC[magic]}, not for tokens.")
    if head.startswith((b"PK\x03\x04", b"\x93NUMPY")):
        raise UsageError(
            f"{file} has the header of torch.save or np.save, but a .bin holds bare ids. "
            "Save them with np.save, under a name that ends with .npy."
        )
    if not named:
        _refuse_other_width(file, head, assumed)
    return TokenFile.open(file, named or assumed, table=_table_beside(file))


def open_npy(source: DataFile) -> TokenFile:
    file = source.path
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
    if spare := file.stat().st_size - array.offset - array.nbytes:
        raise UsageError(
            f"{file} has {spare:,} bytes after its array. Save each array in a file of its own."
        )
    return TokenFile.open(file, array.dtype, array.offset, table=_table_beside(file))


def _table_beside(file: Path) -> TokenTable | None:
    """nanoGPT's meta.pkl. Loading a pickle can run code, so this only lists the constants in it."""
    if not (path := file.with_name("meta.pkl")).is_file():
        return None
    try:
        constants = [value for _, value, _ in pickletools.genops(path.read_bytes())]
    except ValueError:
        constants = []
    characters = dict.fromkeys(x for x in constants if isinstance(x, str) and len(x) == 1)
    return TokenTable(path, "".join(characters), {x for x in constants if isinstance(x, int)})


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
