"""Which format a file has. Its name alone says that."""

from dataclasses import replace
from functools import partial
from pathlib import Path

from orthotrain import DataFormat
from orthotrain_formats.compression import unpack
from orthotrain_formats.tables import arrow_rows, parquet_rows
from orthotrain_formats.text_rows import csv_rows, csv_shape, json_lines, json_rows
from orthotrain_formats.tokens import open_bin, open_npy


def _separated(name: str, separator: str) -> DataFormat:
    rows = partial(csv_rows, separator)
    return DataFormat(name, rows, is_streamed=True, unit="line", hint=csv_shape(separator))


def _refused(cause: str) -> DataFormat:
    return DataFormat("unreadable", refusal=f"is {cause}.")


_FORMATS = {
    ".jsonl .ndjson": DataFormat("JSON Lines", json_lines, is_streamed=True, unit="line"),
    ".json": DataFormat("JSON", json_rows, is_streamed=True),
    ".csv": _separated("CSV", ","),
    ".tsv": _separated("TSV", "\t"),
    ".parquet .pq": DataFormat("Parquet", parquet_rows),
    ".arrow .feather": DataFormat("Arrow", arrow_rows),
    ".bin": DataFormat("bare ids", tokens=open_bin),
    ".npy": DataFormat("NumPy", tokens=open_npy),
    ".gz": DataFormat("gzip", unpack=partial(unpack, "gzip")),
    ".bz2": DataFormat("bzip2", unpack=partial(unpack, "bz2")),
    ".xz": DataFormat("xz", unpack=partial(unpack, "lzma")),
    ".zst .zstd": DataFormat("Zstandard", unpack=partial(unpack, "backports.zstd")),
    ".zip .tar .tgz .tbz .tbz2 .txz .tzst .7z .rar .lz4 .br .npz": _refused(
        "an archive. Unpack it first"
    ),
    ".doc .docx .odt .rtf .pdf .epub .ppt .pptx .pages": _refused(
        "a document with formatting. Save its text as .txt first"
    ),
    ".xls .xlsx .ods .psv .orc .avro .h5 .sqlite .pkl .pickle .pt .safetensors": _refused(
        "in a format that orthotrain doesn't read. Save it as JSON Lines, CSV or Parquet"
    ),
    ".png .jpg .jpeg .gif .webp .mp3 .mp4 .wav": _refused(
        "an image or a recording, which holds no text. Move it out of the corpus"
    ),
}
_BY_SUFFIX = {suffix: one for suffixes, one in _FORMATS.items() for suffix in suffixes.split()}
_POINTER = _refused("a Git LFS pointer, and not the data. Run `git lfs pull`")


def format_of(path: Path) -> DataFormat | None:
    found = _BY_SUFFIX.get(path.suffix.lower())
    is_short = path.is_file() and path.stat().st_size < 200
    if is_short and path.read_bytes().startswith(b"version https://git-lfs"):
        return replace(found or _POINTER, refusal=_POINTER.refusal)
    return found
