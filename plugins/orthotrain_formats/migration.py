"""Chooses and reads files as releases 0.1.0 and 0.2.0 did, so that their runs resume exactly.

Nothing here applies to a new run, and none of it may change: these are the old guesses and faults.
"""

import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from orthotrain import DataFile, DataFolder, DataFormat, TokenFile
from orthotrain_formats import suffixes
from orthotrain_formats.folders import PROGRAMS, Files, in_order_of_name, walk
from orthotrain_formats.tables import parquet_rows

_DESCRIPTION = re.compile(r"(readme|license)(\.\w+)?|dataset_infos?\.json|_success", re.IGNORECASE)
_PARQUET = ".parquet", ".pq"
_TRAIN_WORDS = "train", "training"
_VAL_WORDS = "val", "valid", "validation", "heldout", "holdout"
_TWIN_WORDS = {"dev": "val", "eval": "val", "test": "test"}  # which count beside a training file
_SPLIT_WORDS = *_TRAIN_WORDS, *_VAL_WORDS, *_TWIN_WORDS
_RUN_TOGETHER = re.compile(rf"\b({'|'.join(_SPLIT_WORDS)})(?=(set|data)\b)")  # as in valset


def format_of(path: Path, release: str) -> DataFormat | None:
    suffix = path.suffix.lower()
    if suffix == ".npy":
        return DataFormat("first array", tokens=_first_array)
    if release == "0.1.0" and suffix not in (".jsonl", ".ndjson", ".json"):
        return DataFormat("no header", tokens=_without_header) if suffix == ".bin" else None
    if suffix in _PARQUET:
        return DataFormat("JSON as strings", rows=lambda file: parquet_rows(file, str))
    return suffixes.format_of(path)


def divide(folder: DataFolder) -> tuple[Files, Files]:
    """0.2.0 guessed the splits, and read backups and copies. 0.1.0 held out only a val.bin."""
    pairs = ([folder.path / f"train{x}", folder.path / f"val{x}"] for x in (".bin", ".npy"))
    pair = next((pair for pair in pairs if all(map(Path.is_file, pair))), None)
    files = list(map(folder.file_at, pair or walk(folder.path, in_order_of_name)))
    if folder.release == "0.1.0":
        return (files[:1], files[1:]) if pair else (files, [])
    if tokens := [file for file in files if file.format.tokens]:
        files = tokens
    elif any(file.suffix in _PARQUET or file.compression for file in files):
        files = _without_descriptions(files)
    split = _guess_splits(folder.path, files)
    left = [file for file in files if file.path.resolve() not in folder.held_out]
    train, val = ([x for x in left if split[x] in to] for to in (("train", None), ("val",)))
    if folder.setting != "data.path":
        return [], val if val and "train" in split.values() else files
    has_rows = any(file.format.rows and split[file] == "train" for file in train)
    return _without_descriptions(train) if has_rows else train, val


def _first_array(file: DataFile) -> TokenFile:
    array = np.lib.format.open_memmap(file.path, mode="r")
    whole = TokenFile.open(file.path, "uint8", array.offset)
    return replace(whole, dtype=array.dtype, count=array.size)


def _without_header(file: DataFile) -> TokenFile:
    assumed = "uint16" if file.vocab_size <= 1 << 16 else "uint32"
    return TokenFile.open(file.path, file.bin_dtype or assumed)


def _without_descriptions(files: Files) -> Files:
    return [file for file in files if not _DESCRIPTION.fullmatch(file.path.name)] or files


def _guess_splits(path: Path, files: Files) -> dict[DataFile, str | None]:
    """Plain text needs more evidence than a word, such as a twin: wiki.train for wiki.valid."""
    words = {file: list(_words(file, path)) for file in files}
    train_patterns = {
        pattern for found in words.values() for word, pattern in found if word in _TRAIN_WORDS
    }

    def split(file: DataFile) -> str | None:
        is_clear = file.is_data_set or (file.suffix == ".txt" and bool(train_patterns))
        for word, pattern in words[file]:
            has_twin = pattern in train_patterns or (file.is_data_set and bool(train_patterns))
            if word in _VAL_WORDS and (has_twin or is_clear or pattern == "*"):
                return "val"
            if word in _TWIN_WORDS and has_twin:
                return _TWIN_WORDS[word]
        return "train" if any(word in _TRAIN_WORDS for word, _ in words[file]) else None

    return {file: split(file) for file in files}


def _words(file: DataFile, folder: Path) -> Iterator[tuple[str, str]]:
    """Each word of a path, and the path as a pattern with * in that word's place."""
    names = [*file.path.relative_to(folder).parts[:-1], file.unpacked.stem]
    if file.suffix[1:] in _SPLIT_WORDS:  # as in corpus.valid
        names[-1] = file.unpacked.name
    if file.suffix in PROGRAMS:
        names.pop()
    for depth, name in enumerate(names):
        spaced = re.sub(r"(?<=[a-z])(?=[A-Z])|-of-|[\W\d_]", " ", name).lower()
        words = _RUN_TOGETHER.sub(r"\1 ", spaced).split()
        for index, word in enumerate(words):
            pattern = " ".join([*words[:index], "*", *words[index + 1 :]])
            yield word, "/".join([*names[:depth], pattern])
