"""Lists the files of a corpus, and tells from their names which ones are held out."""

import hashlib
import logging
import os
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, cast

from orthotrain.data.formats import DataFile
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
_BACKUP = re.compile(r".*(~|\.bak|\.backup|\.swp|\.tmp|\.part)|#.*#", re.IGNORECASE)
_BACKUP_OF = re.compile(r"(.+)\.(old|orig|save)", re.IGNORECASE)  # if the original is there
# Files that describe a data set, and are no part of it.
_DESCRIPTION = re.compile(
    r"(readme|license)(\.\w+)?|citation\.(cff|bib)|dataset_(infos?|dict)\.json|_success",
    re.IGNORECASE,
)
_BESIDE_TOKENS = ".json", ".pkl", ".py", ".md"  # what the scripts that write shards leave there
PROGRAMS = ".py", ".ipynb", ".sh", ".yaml", ".yml", ".js", ".ts", ".c", ".h", ".cpp", ".rs", ".go"

# The words of Hugging Face's folders, and two more that can only mean one thing.
_SPLIT_OF_WORD = (
    dict.fromkeys(("train", "training"), "train")
    | dict.fromkeys(("validation", "valid", "val", "dev", "heldout", "holdout"), "val")
    | dict.fromkeys(("test", "testing", "eval", "evaluation"), "test")
)
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")


def corpus_files(path: Path, setting: str, file_at: Callable[[Path], DataFile]) -> list[DataFile]:
    """The file itself, or a folder's files in order of name: all of tokens, or none."""
    files = [file_at(path)]
    if path.is_dir():
        paths = walk(path, lambda one: (file_at(one).format.files or in_order_of_name)(one))
        found = list(map(file_at, paths))
        files = _tokens_or_text([x for x in found if not _is_backup(x.path)], path, setting)
        if others := sorted(set(found).difference(files), key=str):
            log.info("Passing over %s, which is not part of the data set.", describe_files(others))
    if not files:
        raise UsageError(f"{setting} is an empty folder, or holds only hidden files and runs.")
    for file in files:
        if not file.path.is_file():
            raise UsageError(f"{file} is missing, or is a broken link, a pipe or a device.")
    return files


def splits_by_name(folder: Path, files: list[DataFile]) -> dict[DataFile, str]:
    """The split of each file: train, val or test.

    Either every path names one split, or else those that name one are called just val or test.
    """
    paths = {file: file.path.relative_to(folder) for file in files}
    named = {file: splits_named(file, folder) for file in files}
    if all(len(splits) == 1 for splits in named.values()):
        return {file: splits.pop() for file, splits in named.items()}
    split = dict.fromkeys(files, "train")
    for file, path in paths.items():
        word = path.parts[0].partition(".")[0].rstrip("-_ 0123456789")
        is_plain = not file.is_data_set
        if named[file] == {_SPLIT_OF_WORD.get(word if is_plain else word.lower())} != {"train"}:
            split[file] = named[file].pop()
        elif splits_named(file, folder, titles=not is_plain):
            other = next((one for one in files if not splits_named(one, folder)), None)
            raise UsageError(
                f"The names in {folder} don't say clearly what is held out: {path} names "
                + " and ".join(sorted(named[file]))
                + (f", but {paths[other]} names no split" if other else "")
                + ".\nHave one of train, val and test in every path, or name the files in "
                "data.path and data.val_path. If the names mean nothing, set "
                "data.splits_by_name=false."
            )
    return split


def splits_named(file: DataFile, folder: Path, *, titles: bool = True) -> set[str]:
    """The splits that the words of a path name. The name of a program, as in eval.py, names none.

    Without `titles`, a word with a capital doesn't count in a name of several, as in Val_Kilmer.
    """
    splits, names = set(), file.path.relative_to(folder).parts
    for name in names[:-1] if file.suffix in PROGRAMS else names:
        words = {word.lower() for word in _WORD.findall(name.partition(".")[0])}
        is_phrase = len(words - {"set", "data", "split"}) > 1
        for word in _WORD.findall(name):
            if titles or not (is_phrase and word.istitle()):
                splits.add(_SPLIT_OF_WORD.get(re.sub("(set|data)$", "", word.lower())))
    return set(filter(None, splits))


def without_copies(files: list[DataFile]) -> list[DataFile]:
    """Each file's content once, since a copy in the last tenth would be trained on too."""
    sizes = Counter(file.path.stat().st_size for file in files)
    originals: dict[
        object, DataFile
    ] = {}  # by name without its format, and by size and first bytes
    kept = []
    for file in files:
        name = file.unpacked.absolute()
        has_format = file.format.rows or file.format.tokens
        namesake = originals.setdefault(name.with_suffix("") if has_format else name, file)
        original, size = namesake, file.path.stat().st_size
        if original is file and size and sizes[size] > 1 and not file.format.tokens:
            with file.path.open("rb") as stream:
                original = originals.setdefault((size, hash(stream.read(1 << 16))), file)
        if original is not file and _digest(original) == _digest(file):
            log.info("Passing over %s, which is a copy of %s.", file, original)
        elif namesake is not file:
            raise UsageError(
                f"{namesake} and {file} seem to be the same data in two forms, so what is held "
                "out could be trained on too.\nRemove one, or rename it if it holds other data."
            )
        else:
            kept.append(file)
    return kept


def without_descriptions(files: list[DataFile]) -> list[DataFile]:
    """The files of a data set, without its README and the like."""
    return [file for file in files if not _DESCRIPTION.fullmatch(file.path.name)] or files


def describe_files(files: Sequence[DataFile | Path]) -> str:
    """The first file and the number of the others, for a message."""
    return str(files[0]) + (f" and {len(files) - 1:,} more" if files[1:] else "")


def walk(folder: Path, entries: Callable[[Path], list[Path]]) -> Iterator[Path]:
    """The files under a folder, but for hidden ones and runs. `entries` lists one folder."""
    for entry in entries(folder):
        if entry.name.startswith(".") or entry.name in _CLUTTER:
            continue
        if not entry.is_dir():
            yield entry
            continue
        is_loop = entry.is_symlink() and folder.resolve().is_relative_to(entry.resolve())
        is_output = any(all((entry / name).exists() for name in row) for row in _RUN_FOLDER_FILES)
        if not (is_loop or is_output):
            yield from walk(entry, entries)


def in_order_of_name(folder: Path) -> list[Path]:
    """Names sort as bytes, so that the order is the same in every locale."""
    return sorted(folder.iterdir(), key=lambda entry: os.fsencode(entry.name))


def _tokens_or_text(files: list[DataFile], folder: Path, setting: str) -> list[DataFile]:
    """A folder's token files if it has any, since its text is what they were made from."""
    tokens = [file for file in files if file.format.tokens]
    train = [file for file in tokens or files if "train" in splits_named(file, folder)]
    if not tokens:
        if any(file.format.rows for file in train):
            files = [x for x in files if x.path.parent != folder or x.suffix not in PROGRAMS]
        # In a folder of plain text with no splits, a README is one more document.
        return without_descriptions(files) if train or any(x.is_data_set for x in files) else files
    texts = [x for x in without_descriptions(files) if not x.format.tokens]
    if (texts := [file for file in texts if file.suffix not in _BESIDE_TOKENS]) and not train:
        raise UsageError(
            f"{setting} holds both tokens ({describe_files(tokens)}) and text "
            f"({describe_files(texts)}).\n"
            "Keep one kind in a folder, or mix them with data.path=[a,b]."
        )
    return tokens


def _is_backup(file: Path) -> bool:
    of = _BACKUP_OF.fullmatch(file.name)
    return bool(_BACKUP.fullmatch(file.name) or (of and file.with_name(of[1]).is_file()))


def _digest(file: DataFile) -> bytes:
    with file.open() as stream:
        return hashlib.file_digest(cast(Any, stream), "sha256").digest()
