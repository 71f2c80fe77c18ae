"""Reads a stored run's corpus as the release that began it did, so that it resumes exactly.

Nothing here applies to a new run, and none of it may change: these are the old guesses and faults.
"""

import hashlib
import logging
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from orthotrain.data.corpus import FINGERPRINT_PREFIX, Corpus, Part
from orthotrain.data.folders import describe_files, in_order_of_name, walk
from orthotrain.data.formats import (
    JSON_LINES,
    PARQUET,
    TOKENS,
    Advance,
    Document,
    format_of,
    has_rows,
    read_documents,
    read_text,
    uncompressed,
)
from orthotrain.data.reader import Reader
from orthotrain.data.token_files import TokenFile, open_npy, open_raw
from orthotrain.data.tokenizing import DocumentEncoder
from orthotrain.tokenizer import ByteTokenizer, IdTokenizer, Tokenizer

log = logging.getLogger(__name__)

_DESCRIPTION = re.compile(r"(readme|license)(\.\w+)?|dataset_infos?\.json|_success", re.IGNORECASE)
_CODE = ".py", ".ipynb", ".sh", ".yaml", ".yml", ".js", ".ts", ".c", ".h", ".cpp", ".rs", ".go"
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

    def train_and_val_files(self, path: Path, held_out: set[Path]) -> tuple[list[Path], list[Path]]:
        split = _guess_splits(path, files := _files(path))
        left = [file for file in files if file.resolve() not in held_out]
        train = [file for file in left if split[file] in ("train", None)]
        if any(has_rows(file) and split[file] == "train" for file in train):
            train = _without_descriptions(train)
        return train, [file for file in left if split[file] == "val"]

    def val_files(self, path: Path) -> list[Path]:
        split = _guess_splits(path, files := _files(path))
        val = [file for file in files if split[file] == "val"]
        return val if val and "train" in split.values() else files

    def read(
        self, path: Path, files: list[Path], field: str | None, split: str | None = None
    ) -> Part:
        is_whole = split == "train" and files == _files(path)  # which was cached with no label
        return super().read(path, files, field, None if is_whole else split)

    def check(self, corpus: Corpus) -> Corpus:
        for source in corpus.train:
            source.weight = max(len(source.tokens), 1) if source.weight is None else source.weight
        if len(corpus.val) > 1:
            for source, held_out in zip(corpus.train, corpus.val, strict=True):
                held_out.weight = source.weight
        return _Corpus020(**vars(corpus))

    def _recipe(self, field: str, split: str | None) -> list[Any]:
        """The key under which the release cached these tokens."""
        tokenizer = self.tokenizer
        optional = {
            "field": field != "text" and [field],
            "split": split,
            "rules_after_0.1.0": type(self) is _Reader020 and type(tokenizer) is not ByteTokenizer,
            "split_special_tokens": tokenizer.settings().get("split_special_tokens"),
        }
        in_use = [[key, value] for key, value in optional.items() if value]
        return [self.config.encoding, tokenizer.definition(), tokenizer.end, *in_use]

    def _open(self, file: Path) -> TokenFile:
        return open_npy(file, whole=False) if format_of(file) == ".npy" else super()._open(file)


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

    encoder = _Encoder010

    def train_and_val_files(self, path: Path, held_out: set[Path]) -> tuple[list[Path], list[Path]]:
        if pair := _nanogpt_pair(path):
            return pair[:1], pair[1:]
        files = list(walk(path, in_order_of_name)) if path.is_dir() else [path]
        if named := [x for x, to in _guess_splits(path, files).items() if to in ("val", "test")]:
            log.warning(
                "This run began in release 0.1.0, which didn't hold out %s. It goes on as it was.",
                describe_files(named),
            )
        return files, []

    def claimed(self, files: list[Path], field: str | None) -> None:
        return None

    def tokenizer_for_ids(self, corpus: Corpus) -> Tokenizer:
        size = max(part.summary.largest + 1 for part in corpus.parts)
        return IdTokenizer(size) if size > ByteTokenizer.vocab_size else ByteTokenizer()

    def check(self, corpus: Corpus) -> Corpus:
        return _Corpus010(**vars(corpus))

    def _refuse_unreadable(self, files: list[Path]) -> None:
        pass

    def _documents(self, file: Path, field: str, advance: Advance) -> Iterator[Document]:
        if file.suffix.lower() in (*JSON_LINES, ".json"):
            return read_documents(file, self.config.encoding, field, advance)
        return iter([read_text(file, self.config.encoding, advance)])

    def _open(self, file: Path) -> TokenFile:
        if format_of(file) == ".npy":
            return super()._open(file)
        return open_raw(file, self.config.bin_dtype or self._bin_dtype)


def _files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    files = _nanogpt_pair(path) or list(walk(path, in_order_of_name))
    if tokens := [file for file in files if format_of(file) in TOKENS]:
        return tokens
    is_data_set = any(format_of(file) in PARQUET or file != uncompressed(file) for file in files)
    return _without_descriptions(files) if is_data_set else files


def _nanogpt_pair(folder: Path) -> list[Path] | None:
    pairs = ([folder / f"train{suffix}", folder / f"val{suffix}"] for suffix in TOKENS)
    return next((pair for pair in pairs if all(file.is_file() for file in pair)), None)


def _without_descriptions(files: list[Path]) -> list[Path]:
    return [file for file in files if not _DESCRIPTION.fullmatch(file.name)] or files


def _guess_splits(path: Path, files: list[Path]) -> dict[Path, str | None]:
    """Plain text needs more evidence than a word, such as a twin: wiki.train for wiki.valid."""
    if not path.is_dir():
        return dict.fromkeys(files)
    words = {file: list(_words(file.relative_to(path))) for file in files}
    train_patterns = {
        pattern for found in words.values() for word, pattern in found if word in _TRAIN_WORDS
    }

    def split(file: Path) -> str | None:
        is_data_set = has_rows(file) or format_of(file) in TOKENS or file != uncompressed(file)
        is_clear = is_data_set or (format_of(file) == ".txt" and bool(train_patterns))
        for word, pattern in words[file]:
            has_twin = pattern in train_patterns or (is_data_set and bool(train_patterns))
            if word in _VAL_WORDS and (has_twin or is_clear or pattern == "*"):
                return "val"
            if word in _TWIN_WORDS and has_twin:
                return _TWIN_WORDS[word]
        return "train" if any(word in _TRAIN_WORDS for word, _ in words[file]) else None

    return {file: split(file) for file in files}


def _words(relative: Path) -> Iterator[tuple[str, str]]:
    """Each word of a path, and the path as a pattern with * in that word's place."""
    names = [*relative.parts[:-1], uncompressed(relative).stem]
    if format_of(relative)[1:] in _SPLIT_WORDS:  # as in corpus.valid
        names[-1] = uncompressed(relative).name
    if format_of(relative) in _CODE:
        names.pop()
    for depth, name in enumerate(names):
        spaced = re.sub(r"(?<=[a-z])(?=[A-Z])|-of-|[\W\d_]", " ", name).lower()
        words = _RUN_TOGETHER.sub(r"\1 ", spaced).split()
        for index, word in enumerate(words):
            pattern = " ".join([*words[:index], "*", *words[index + 1 :]])
            yield word, "/".join([*names[:depth], pattern])
