"""Which files a path names, and which of them their names hold out."""

import logging
import os
import re
from collections.abc import Iterator
from pathlib import Path

from orthotrain.data.formats import PARQUET, TOKENS, format_of, has_rows, uncompressed
from orthotrain.errors import UsageError

log = logging.getLogger(__name__)

_CLUTTER = "Thumbs.db", "desktop.ini", "__MACOSX", "__pycache__"
_OUTPUT_MARKS = (  # a folder with all of one row is a run's or a sweep's
    ("config.json", "result.json"),
    (".hydra",),
    ("multirun.yaml",),
    ("optimization_results.yaml",),
)
_NOTES = re.compile(r"(readme|license)(\.\w+)?|dataset_infos?\.json|_success", re.IGNORECASE)
_BESIDE_TOKENS = ".json", ".pkl", ".py", ".md"  # what the scripts that write shards leave there

_DATA_SETS = *TOKENS, *PARQUET, ".jsonl", ".ndjson"
# A train.py and an eval.py are two programs, and no split.
_CODE = ".py", ".ipynb", ".sh", ".yaml", ".yml", ".js", ".ts", ".c", ".h", ".cpp", ".rs", ".go"
_TRAIN, _VAL = ("train", "training"), ("val", "valid", "validation")
# Alone, these words mean too many other things. They count only beside training files.
_BESIDE_TRAIN = {"dev": "val", "eval": "val", "test": "test"}


def corpus_files(path: Path, setting: str) -> list[Path]:
    """The file itself, or a folder's files in order of name: all of tokens, or all of text."""
    if not path.is_dir():
        files = [path]
    elif pair := _nanogpt_pair(path):
        files = pair
        if others := [
            one for one in sorted(path.iterdir()) if format_of(one) in TOKENS and one not in pair
        ]:
            log.warning("Leaving out %s, since the folder has a %s.", listed(others), pair[0].name)
    else:
        files = _one_kind(list(_walk(path)), path, setting)
    if not files:
        raise UsageError(f"{setting} is an empty folder, or holds only hidden files and runs.")
    for file in files:
        if not file.is_file():
            raise UsageError(f"{file} is a broken link, a pipe or a device. Use a regular file.")
    return files


def splits(path: Path, files: list[Path]) -> dict[Path, str | None]:
    """For each file under `path`, the split that its name gives: train, val, test or None.

    A word anywhere in its path is enough for a data set's file, as in fineweb_val_000000.bin.
    Plain text could be form-validation.md, so it needs a twin that is named for training, or else
    the word for its whole name.
    """
    if not path.is_dir():
        return dict.fromkeys(files)
    words = {file: list(_words(file.relative_to(path))) for file in files}
    twins = {rest for found in words.values() for word, rest in found if word in _TRAIN}

    def split(file: Path) -> str | None:
        is_data_set = format_of(file) in _DATA_SETS or file != uncompressed(file)
        for word, rest in words[file]:
            has_twin = rest in twins or (is_data_set and bool(twins))
            if word in _VAL and (has_twin or is_data_set or rest == "*"):
                return "val"
            if word in _BESIDE_TRAIN and has_twin:
                return _BESIDE_TRAIN[word]
        return "train" if any(word in _TRAIN for word, _ in words[file]) else None

    return {file: split(file) for file in files}


def only_rows(files: list[Path]) -> list[Path]:
    """The files of a folder of chat data, without those that describe it."""
    if notes := [file for file in files if _NOTES.fullmatch(file.name) and len(files) > 1]:
        log.info("Passing over %s, as no part of the data set.", listed(notes))
    kept = [file for file in files if file not in notes]
    if texts := [file for file in kept if not has_rows(file)]:
        raise UsageError(
            f"{listed(texts)} is text, in a folder of conversations.\n"
            "Keep one kind in a folder, or mix them with data.path=[a,b]."
        )
    return kept


def listed(files: list[Path]) -> str:
    """For a message."""
    return str(files[0]) + (f" and {len(files) - 1:,} more" if files[1:] else "")


def _words(relative: Path) -> Iterator[tuple[str, str]]:
    """Each word of a path, with the words around it: a/wiki.val-01.txt has ("val", "a/wiki *")."""
    names = [*relative.parts[:-1], uncompressed(relative).stem]
    if format_of(relative)[1:] in (*_TRAIN, *_VAL, *_BESIDE_TRAIN):  # as in corpus.valid
        names[-1] = uncompressed(relative).name
    if format_of(relative) in _CODE:
        names.pop()
    for depth, name in enumerate(names):
        spaced = re.sub(r"(?<=[a-z])(?=[A-Z])|-of-", " ", name)
        words = re.findall(r"[^\W\d_]+", spaced.lower())
        for index, word in enumerate(words):
            around = " ".join([*words[:index], "*", *words[index + 1 :]])
            yield word, "/".join([*names[:depth], around])


def _nanogpt_pair(folder: Path) -> list[Path] | None:
    pairs = ([folder / f"train{suffix}", folder / f"val{suffix}"] for suffix in TOKENS)
    return next((pair for pair in pairs if all(file.is_file() for file in pair)), None)


def _one_kind(files: list[Path], folder: Path, setting: str) -> list[Path]:
    """Without what describes a data set, and without the text that shards were made from."""
    tokens = [file for file in files if format_of(file) in TOKENS]
    is_packed = any(format_of(file) in PARQUET or file != uncompressed(file) for file in files)
    kept = [file for file in files if not ((tokens or is_packed) and _NOTES.fullmatch(file.name))]
    if tokens:
        texts = [file for file in kept if format_of(file) not in (*TOKENS, *_BESIDE_TOKENS)]
        if texts and "train" not in splits(folder, tokens).values():
            raise UsageError(
                f"{setting} holds both tokens ({listed(tokens)}) and text ({listed(texts)}).\n"
                "Keep one kind in a folder, or mix them with data.path=[a,b]."
            )
        kept = tokens
    if others := sorted(set(files).difference(kept)):
        log.info("Passing over %s, as no part of the data set.", listed(others))
    return kept


def _walk(folder: Path) -> Iterator[Path]:
    # Names sort as bytes, so that the order is the same in every locale.
    for entry in sorted(folder.iterdir(), key=lambda entry: os.fsencode(entry.name)):
        if entry.name.startswith(".") or entry.name in _CLUTTER:
            continue
        if not entry.is_dir():
            yield entry
            continue
        is_loop = entry.is_symlink() and folder.resolve().is_relative_to(entry.resolve())
        is_output = any(all((entry / name).exists() for name in row) for row in _OUTPUT_MARKS)
        if not (is_loop or is_output):
            yield from _walk(entry)
