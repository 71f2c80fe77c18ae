"""Lists the files of a corpus, and tells from their names which ones are held out."""

import logging
import os
import re
from collections.abc import Iterator
from pathlib import Path

from orthotrain.data.formats import PARQUET, TOKENS, format_of, has_rows, uncompressed
from orthotrain.errors import UsageError

log = logging.getLogger(__name__)

_CLUTTER = "Thumbs.db", "desktop.ini", "__MACOSX", "__pycache__"
# A folder that holds all the names in one of these tuples was written by a run or a sweep.
_RUN_FOLDER_FILES = (
    ("config.json", "result.json"),
    (".hydra",),
    ("multirun.yaml",),
    ("optimization_results.yaml",),
)
# Files that describe a data set, and are no part of it.
_DESCRIPTIONS = re.compile(r"(readme|license)(\.\w+)?|dataset_infos?\.json|_success", re.IGNORECASE)
_BESIDE_TOKENS = ".json", ".pkl", ".py", ".md"  # what the scripts that write shards leave there
# The name of a program says nothing of a split: eval.py isn't held out from train.py.
_CODE = ".py", ".ipynb", ".sh", ".yaml", ".yml", ".js", ".ts", ".c", ".h", ".cpp", ".rs", ".go"

_TRAIN_WORDS = "train", "training"
_VAL_WORDS = "val", "valid", "validation", "heldout", "holdout"
# These words have many other meanings, so they name a split only beside a training file.
_AMBIGUOUS_WORDS = {"dev": "val", "eval": "val", "test": "test"}
_SPLIT_WORDS = *_TRAIN_WORDS, *_VAL_WORDS, *_AMBIGUOUS_WORDS
_RUN_TOGETHER = re.compile(rf"\b({'|'.join(_SPLIT_WORDS)})(?=(set|data)\b)")  # as in valset


def corpus_files(path: Path, setting: str) -> list[Path]:
    """The file itself, or a folder's files in order of name: all of tokens, or all of text."""
    if not path.is_dir():
        files = [path]
    elif pair := _nanogpt_pair(path):
        files = pair
        if others := [
            one for one in sorted(path.iterdir()) if format_of(one) in TOKENS and one not in pair
        ]:
            log.warning(
                "Leaving out %s, since the folder has a %s.", describe_files(others), pair[0].name
            )
    else:
        files = _tokens_or_text(list(_walk(path)), path, setting)
    if not files:
        raise UsageError(f"{setting} is an empty folder, or holds only hidden files and runs.")
    for file in files:
        if not file.is_file():
            raise UsageError(f"{file} is a broken link, a pipe or a device. Use a regular file.")
    return files


def splits_by_name(path: Path, files: list[Path]) -> dict[Path, str | None]:
    """For each file under `path`, the split that its name gives: train, val, test or None.

    For rows, tokens or a compressed file, a word anywhere in the path is enough, as in
    fineweb_val_000000.bin. Plain text could be a page such as form-validation.md, so it needs more
    evidence, such as a twin: wiki.train.raw is the twin of wiki.valid.raw.
    """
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
            if word in _AMBIGUOUS_WORDS and has_twin:
                return _AMBIGUOUS_WORDS[word]
        return "train" if any(word in _TRAIN_WORDS for word, _ in words[file]) else None

    return {file: split(file) for file in files}


def sounds_held_out(folder: Path, file: Path) -> bool:
    """Whether a word such as "val" is in its path, even if `splits_by_name` ignores it."""
    return file != folder and any(x in _VAL_WORDS for x, _ in _words(file.relative_to(folder)))


def without_descriptions(files: list[Path]) -> list[Path]:
    """The files of a data set, without its README and the like."""
    kept = [file for file in files if not _DESCRIPTIONS.fullmatch(file.name)] or files
    _log_skipped(files, kept)
    return kept


def describe_files(files: list[Path]) -> str:
    """The first file and the number of the others, for a message."""
    return str(files[0]) + (f" and {len(files) - 1:,} more" if files[1:] else "")


def _words(relative: Path) -> Iterator[tuple[str, str]]:
    """Each word of a path, and the path as a pattern with * in that word's place.

    For a/wiki.val-01.txt these are ("a", "*"), ("wiki", "a/* val") and ("val", "a/wiki *").
    """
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


def _nanogpt_pair(folder: Path) -> list[Path] | None:
    pairs = ([folder / f"train{suffix}", folder / f"val{suffix}"] for suffix in TOKENS)
    return next((pair for pair in pairs if all(file.is_file() for file in pair)), None)


def _tokens_or_text(files: list[Path], folder: Path, setting: str) -> list[Path]:
    """A folder's token files if it has any, since its text is what they were made from."""
    tokens = [file for file in files if format_of(file) in TOKENS]
    if not tokens:
        # In a folder of plain text, a README is one more document.
        is_data_set = any(format_of(x) in PARQUET or x != uncompressed(x) for x in files)
        return without_descriptions(files) if is_data_set else files
    texts = [
        file
        for file in files
        if not (format_of(file) in (*TOKENS, *_BESIDE_TOKENS) or _DESCRIPTIONS.fullmatch(file.name))
    ]
    if texts and "train" not in splits_by_name(folder, tokens).values():
        raise UsageError(
            f"{setting} holds both tokens ({describe_files(tokens)}) and text "
            f"({describe_files(texts)}).\n"
            "Keep one kind in a folder, or mix them with data.path=[a,b]."
        )
    _log_skipped(files, tokens)
    return tokens


def _log_skipped(files: list[Path], kept: list[Path]) -> None:
    if others := sorted(set(files).difference(kept)):
        log.info("Passing over %s, which is not part of the data set.", describe_files(others))


def _walk(folder: Path) -> Iterator[Path]:
    # Names sort as bytes, so that the order is the same in every locale.
    for entry in sorted(folder.iterdir(), key=lambda entry: os.fsencode(entry.name)):
        if entry.name.startswith(".") or entry.name in _CLUTTER:
            continue
        if not entry.is_dir():
            yield entry
            continue
        is_loop = entry.is_symlink() and folder.resolve().is_relative_to(entry.resolve())
        is_output = any(all((entry / name).exists() for name in row) for row in _RUN_FOLDER_FILES)
        if not (is_loop or is_output):
            yield from _walk(entry)
