"""Reads a stored run's corpus as the release that began it did, so that it resumes exactly.

Nothing here applies to a new run, and none of it may change: these are the old guesses and faults.
"""

import hashlib
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from orthotrain.data.corpus import FINGERPRINT_PREFIX, Corpus
from orthotrain.data.folders import PROGRAMS, in_order_of_name, walk
from orthotrain.data.formats import TEXT, DataFile, DataFormat
from orthotrain.data.reader import Files, Reader
from orthotrain.data.token_files import TokenFile
from orthotrain.data.tokenizing import DocumentEncoder
from orthotrain.tokenizer import ByteTokenizer, IdTokenizer, Tokenizer

_DESCRIPTION = re.compile(r"(readme|license)(\.\w+)?|dataset_infos?\.json|_success", re.IGNORECASE)
_TRAIN_WORDS = "train", "training"
_VAL_WORDS = "val", "valid", "validation", "heldout", "holdout"
_TWIN_WORDS = {"dev": "val", "eval": "val", "test": "test"}  # which count beside a training file
_SPLIT_WORDS = *_TRAIN_WORDS, *_VAL_WORDS, *_TWIN_WORDS
_RUN_TOGETHER = re.compile(rf"\b({'|'.join(_SPLIT_WORDS)})(?=(set|data)\b)")  # as in valset


def reader_for(fingerprint: str | None) -> type[Reader]:
    """The reader for a run with this corpus fingerprint. A new run has none."""
    if fingerprint is None or fingerprint.startswith(FINGERPRINT_PREFIX):
        return Reader
    return _Reader020 if fingerprint.startswith("2-") else _Reader010


class _Corpus020(Corpus):
    @property
    def fingerprint(self) -> str:
        return "2-" + super().fingerprint.removeprefix(FINGERPRINT_PREFIX)


class _Reader020(Reader):
    """Guesses the splits, reads backups and copies, and counts tokens that are never trained on."""

    release = "0.2.0"

    def file_at(self, path: Path) -> DataFile:
        file = super().file_at(path)
        return replace(file, format=_FIRST_ARRAY) if file.suffix == ".npy" else file

    def train_and_val_files(self, path: Path, held_out: set[Path]) -> tuple[Files, Files]:
        split = _guess_splits(path, files := self._files(path))
        left = [file for file in files if file.path.resolve() not in held_out]
        train = [file for file in left if split[file] in ("train", None)]
        if any(file.format.rows and split[file] == "train" for file in train):
            train = _without_descriptions(train)
        return train, [file for file in left if split[file] == "val"]

    def val_files(self, path: Path) -> Files:
        split = _guess_splits(path, files := self._files(path))
        val = [file for file in files if split[file] == "val"]
        return val if val and "train" in split.values() else files

    def check(self, corpus: Corpus) -> Corpus:
        for source in corpus.train:
            source.weight = max(len(source.tokens), 1) if source.weight is None else source.weight
        if len(corpus.val) > 1:
            for source, held_out in zip(corpus.train, corpus.val, strict=True):
                held_out.weight = source.weight
        return _Corpus020(**vars(corpus))

    def _files(self, path: Path) -> Files:
        files = list(map(self.file_at, _nanogpt_pair(path) or _every_file(path)))
        if tokens := [file for file in files if file.format.tokens]:
            return tokens
        is_data_set = any(x.suffix in (".parquet", ".pq") or x.compression for x in files)
        return _without_descriptions(files) if is_data_set else files


class _Corpus010(Corpus):
    @property
    def fingerprint(self) -> str:
        digests = " ".join(part.summary.digest for part in self.parts)
        return hashlib.sha256(digests.encode()).hexdigest()


class _Encoder010(DocumentEncoder):
    """Adds start and end tokens even to a document that has them, and ignores runs at a cut."""

    def _opening(self, text: str) -> tuple[int, ...]:
        return self.tokenizer.start

    def _closing(self, before: str, text: str) -> tuple[int, ...]:
        end = self.tokenizer.end
        return (end,) if before and end is not None else super()._closing(before, text)

    def _before_run(self, text: str, position: int, start: int) -> int:
        return position


class _Reader010(_Reader020):
    """Holds out no text file, and reads llm.c's header as ids and all but JSON Lines as text."""

    release, encoder = "0.1.0", _Encoder010

    def file_at(self, path: Path) -> DataFile:
        file = super().file_at(path)
        if path.suffix.lower() in (".jsonl", ".ndjson", ".json", ".npy"):
            return file
        return replace(file, format=_NO_HEADER if file.suffix == ".bin" else TEXT)

    def train_and_val_files(self, path: Path, held_out: set[Path]) -> tuple[Files, Files]:
        if pair := list(map(self.file_at, _nanogpt_pair(path))):
            return pair[:1], pair[1:]
        return list(map(self.file_at, _every_file(path))), []

    def claimed(self, files: Files, field: str | None) -> None:
        return None

    def tokenizer_for_ids(self, corpus: Corpus) -> Tokenizer:
        size = max(part.summary.largest + 1 for part in corpus.parts)
        return IdTokenizer(size) if size > ByteTokenizer.vocab_size else ByteTokenizer()

    def check(self, corpus: Corpus) -> Corpus:
        return _Corpus010(**vars(corpus))


def _first_array(file: DataFile) -> TokenFile:
    array = np.lib.format.open_memmap(file.path, mode="r")
    whole = TokenFile.open(file.path, "uint8", array.offset)
    return replace(whole, dtype=array.dtype, count=array.size)


def _without_header(file: DataFile) -> TokenFile:
    assumed = "uint16" if file.vocab_size <= 1 << 16 else "uint32"
    return TokenFile.open(file.path, file.bin_dtype or assumed)


_FIRST_ARRAY = DataFormat("first array", tokens=_first_array)
_NO_HEADER = DataFormat("no header", tokens=_without_header)


def _every_file(path: Path) -> list[Path]:
    return list(walk(path, in_order_of_name)) if path.is_dir() else [path]


def _nanogpt_pair(folder: Path) -> list[Path]:
    pairs = ([folder / f"train{suffix}", folder / f"val{suffix}"] for suffix in (".bin", ".npy"))
    return next((pair for pair in pairs if all(file.is_file() for file in pair)), [])


def _without_descriptions(files: Files) -> Files:
    return [file for file in files if not _DESCRIPTION.fullmatch(file.path.name)] or files


def _guess_splits(path: Path, files: Files) -> dict[DataFile, str | None]:
    """Plain text needs more evidence than a word, such as a twin: wiki.train for wiki.valid."""
    if not path.is_dir():
        return dict.fromkeys(files)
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
