"""Tells a file's format from its name, and refuses the formats that can't be a corpus."""

from pathlib import Path

from orthotrain.errors import UsageError

TOKENS = ".bin", ".npy"
JSON_LINES = ".jsonl", ".ndjson", ".json"
PARQUET = ".parquet", ".pq"
# For each suffix, the module whose `open` decompresses it.
COMPRESSIONS = {
    ".gz": "gzip",
    ".bz2": "bz2",
    ".xz": "lzma",
    ".zst": "backports.zstd",
    ".zstd": "backports.zstd",
}

_TABLE = (
    "a table, and its header and other columns would be trained on. Save it as JSON Lines or "
    "Parquet, and name the text's column in data.field. To train on it as it is, rename it to .txt"
)
_ARCHIVE = "an archive. Unpack it first"
_DOCUMENT = "a document with formatting. Save its text as .txt first"
_DATA = "in a binary format that orthotrain doesn't read. Save it as Parquet or JSON Lines"
_PICKLE = "a pickle, which orthotrain never loads. Save it as text, JSON Lines or a .npy of ids"
_MEDIA = "an image or a recording, which holds no text. Move it out of the corpus"
_MISNAMED = "{} data, although its name doesn't say so. End its name with {}"

_SUFFIXES = {
    _TABLE: ".csv .tsv .psv",
    _ARCHIVE: ".zip .tar .tgz .tbz .tbz2 .txz .tzst .7z .rar .lz4 .br .npz",
    _DOCUMENT: ".doc .docx .odt .rtf .pdf .epub .ppt .pptx .pages",
    _DATA: ".xls .xlsx .ods .arrow .feather .orc .avro .h5 .sqlite .pkl .pickle .pt .safetensors",
    _MEDIA: ".png .jpg .jpeg .gif .webp .mp3 .mp4 .wav",
}
_FIRST_BYTES = {
    b"PK\x03\x04": "a zip archive, or a document or a PyTorch file that is one. Unpack it first",
    b"7z\xbc\xaf\x27\x1c": _ARCHIVE,
    b"Rar!\x1a\x07": _ARCHIVE,
    b"%PDF-": _DOCUMENT,
    b"{\\rtf1": _DOCUMENT,
    b"\xd0\xcf\x11\xe0": _DOCUMENT,
    b"ARROW1\x00": _DATA,
    b"\x89HDF\r\n": _DATA,
    b"\x80\x04\x95": _PICKLE,
    b"\x80\x05\x95": _PICKLE,
    b"SQLite format 3\x00": _DATA,
    b"\x89PNG\r\n": _MEDIA,
    b"\xff\xd8\xff\xe0": _MEDIA,
    b"\x1f\x8b\x08": _MISNAMED.format("gzip", ".gz"),
    b"\x28\xb5\x2f\xfd": _MISNAMED.format("Zstandard", ".zst"),
    b"BZh91AY&SY": _MISNAMED.format("bzip2", ".bz2"),
    b"\xfd7zXZ\x00": _MISNAMED.format("xz", ".xz"),
    b"PAR1\x15": _MISNAMED.format("Parquet", ".parquet"),
    b"\x93NUMPY": _MISNAMED.format("NumPy", ".npy"),
    b"version https://git-lfs": "a Git LFS pointer, and not the data. Run `git lfs pull`",
}


def uncompressed(file: Path) -> Path:
    """The name that a file would have once it was decompressed."""
    return file.with_suffix("") if file.suffix.lower() in COMPRESSIONS else file


def format_of(file: Path) -> str:
    """The suffix that says how to read a file: .jsonl for both a.jsonl and a.JSONL.gz."""
    return uncompressed(file).suffix.lower()


def has_rows(file: Path) -> bool:
    return format_of(file) in (*JSON_LINES, *PARQUET)


def place_of(file: Path, number: int) -> str:
    """Names a row in a message, as in "a.jsonl, line 3" or "a.parquet, row 3"."""
    return f"{file}, {'row' if format_of(file) in PARQUET else 'line'} {number}"


def refuse_by_name(file: Path) -> None:
    suffix = format_of(file)
    for cause, suffixes in _SUFFIXES.items():
        if suffix in suffixes.split():
            raise UsageError(f"{file} is {cause}.")
    if suffix in (*TOKENS, *PARQUET) and file != uncompressed(file):
        raise UsageError(f"{file} is compressed, but a {suffix} is read in place. Unpack it first.")


def refuse_by_content(file: Path, first_bytes: bytes) -> None:
    if first_bytes[257:263] in (b"ustar\0", b"ustar "):  # a tar starts with a file's name
        raise UsageError(f"{file} is {_ARCHIVE}.")
    for mark, cause in _FIRST_BYTES.items():
        if first_bytes.startswith(mark):
            raise UsageError(f"{file} is {cause}.")
