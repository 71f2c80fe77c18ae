"""Lists the files of a corpus, and tells from their names which ones are held out."""

import hashlib
import json
import logging
import os
import re
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, cast

from orthotrain import DataFile, DataFolder, UsageError

log = logging.getLogger("orthotrain.formats")

Files = list[DataFile]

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
_BESIDE_TOKENS = ".json", ".pkl", ".py", ".md"  # what the scripts that write shards leave there
PROGRAMS = ".py", ".ipynb", ".sh", ".yaml", ".yml", ".js", ".ts", ".c", ".h", ".cpp", ".rs", ".go"

# The words of Hugging Face's folders, and two more that can only mean one thing.
_SPLIT_OF_WORD = (
    dict.fromkeys(("train", "training"), "train")
    | dict.fromkeys(("validation", "valid", "val", "dev", "heldout", "holdout"), "val")
    | dict.fromkeys(("test", "testing", "eval", "evaluation"), "test")
)
_ANY_SPLIT = re.compile("|".join(_SPLIT_OF_WORD))
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")


def divide(folder: DataFolder) -> tuple[Files, Files]:
    """The files to train on, and those to validate on."""
    path, files = folder.path, _data_files(folder)
    if folder.setting != "data.path":
        return [], without_copies(_val_files(folder, files))
    left = [x for x in files if not folder.held_out or x.path.resolve() not in folder.held_out]
    split = splits_by_name(path, left) if folder.splits_by_name else dict.fromkeys(left, "train")
    train, val, test = ([x for x in left if split[x] == to] for to in ("train", "val", "test"))
    if test:
        log.info("Leaving out %s, as test data.", DataFile.describe(test))
    # Of two copies, the one that is held out stays.
    kept = set(without_copies([*map(folder.file_at, sorted(folder.held_out)), *val, *train]))
    return [file for file in train if file in kept], without_copies(val)


def _val_files(folder: DataFolder, files: Files) -> Files:
    """All of them, or if the folder has training files too, only its val files."""
    has_train = any("train" in splits_named(x, folder.path, titles=False) for x in files)
    if not (has_train and folder.splits_by_name):
        return files
    if val := [x for x, split in splits_by_name(folder.path, files).items() if split == "val"]:
        return val
    raise UsageError(
        f"data.val_path={folder.path} has training files and no val file.\n"
        "Name the file to validate on, or set data.splits_by_name=false for all of them."
    )


def _data_files(folder: DataFolder) -> Files:
    """Its files in order of name: all of tokens, or none."""
    found = list(map(folder.file_at, walk(folder.path, _entries)))
    setting = f"{folder.setting}={folder.path}"
    files = _tokens_or_text([x for x in found if not _is_backup(x.path)], folder.path, setting)
    if others := sorted(set(found).difference(files), key=str):
        log.info("Passing over %s, which is not part of the data set.", DataFile.describe(others))
    if not files:
        raise UsageError(f"{setting} is an empty folder, or holds only hidden files and runs.")
    for file in files:
        if not file.path.is_file():
            raise UsageError(f"{file} is missing, or is a broken link, a pipe or a device.")
    return files


def splits_by_name(folder: Path, files: Files) -> dict[DataFile, str]:
    """The split of each file: train, val or test.

    Either every path names one split, or else those that name one are called just val or test.
    """
    named = {file: splits_named(file, folder) for file in files}
    if all(len(splits) == 1 for splits in named.values()):
        return {file: splits.pop() for file, splits in named.items()}
    split = dict.fromkeys(files, "train")
    for file in (file for file in files if named[file]):
        path = file.path.relative_to(folder)
        word = path.parts[0].partition(".")[0].rstrip("-_ 0123456789")
        is_plain = not file.is_data_set
        if named[file] == {_SPLIT_OF_WORD.get(word if is_plain else word.lower())} != {"train"}:
            split[file] = named[file].pop()
        elif splits_named(file, folder, titles=not is_plain):
            other = next((one for one in files if not splits_named(one, folder)), None)
            raise UsageError(
                f"The names in {folder} don't say clearly what is held out: {path} names "
                + " and ".join(sorted(named[file]))
                + (f", but {other.path.relative_to(folder)} names no split" if other else "")
                + ".\nHave one of train, val and test in every path, or name the files in "
                "data.path and data.val_path. If the names mean nothing, set "
                "data.splits_by_name=false."
            )
    return split


def splits_named(file: DataFile, folder: Path, *, titles: bool = True) -> set[str]:
    """The splits that the words of a path name. The name of a program, as in eval.py, names none.

    Without `titles`, a word with a capital doesn't count in a name of several, as in Val_Kilmer.
    """
    splits, names = set(), file.path.parts[len(folder.parts) :]
    if not _ANY_SPLIT.search("/".join(names).lower()):
        return set()
    for name in names[:-1] if file.suffix in PROGRAMS else names:
        words = {word.lower() for word in _WORD.findall(name.partition(".")[0])}
        is_phrase = len(words - {"set", "data", "split"}) > 1
        for word in _WORD.findall(name):
            if titles or not (is_phrase and word.istitle()):
                splits.add(_SPLIT_OF_WORD.get(re.sub("(set|data)$", "", word.lower())))
    return set(filter(None, splits))


def without_copies(files: Files) -> Files:
    """Each file's content once, since a copy in the last tenth would be trained on too."""
    sizes = [file.path.stat().st_size for file in files]
    # By name without its format, and by size and first bytes.
    originals: dict[object, DataFile] = {}
    kept, sharing = [], Counter(sizes)
    for file, size in zip(files, sizes, strict=True):
        name = file.unpacked.absolute()
        has_format = file.format.rows or file.format.tokens
        original = namesake = originals.setdefault(
            name.with_suffix("") if has_format else name, file
        )
        if original is file and size and sharing[size] > 1 and not file.format.tokens:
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


def _entries(folder: Path) -> list[Path]:
    """A folder from `save_to_disk` lists its own files. The others there are caches of `map`."""
    state = folder / "state.json"
    if not (state.exists() and (folder / "dataset_info.json").exists()):
        return in_order_of_name(folder)
    try:
        listed = json.loads(state.read_bytes())["_data_files"]
        return [folder / Path(one["filename"]).name for one in listed]
    except (ValueError, LookupError, TypeError, RecursionError) as error:
        raise UsageError(f"{state} is damaged: it doesn't list the data set's files.") from error


def _tokens_or_text(files: Files, folder: Path, setting: str) -> Files:
    """A folder's token files if it has any, since its text is what they were made from."""
    tokens = [file for file in files if file.format.tokens]
    train = [file for file in tokens or files if "train" in splits_named(file, folder)]
    if not tokens:
        if any(file.format.rows for file in train):
            files = [x for x in files if x.path.parent != folder or x.suffix not in PROGRAMS]
        # In a folder of plain text with no splits, a README is one more document.
        is_data_set = train or any(file.is_data_set for file in files)
        return [x for x in files if not (is_data_set and x.is_description)] or files
    texts = [file for file in files if not (file.format.tokens or file.is_description)]
    if (texts := [file for file in texts if file.suffix not in _BESIDE_TOKENS]) and not train:
        raise UsageError(
            f"{setting} holds both tokens ({DataFile.describe(tokens)}) and text "
            f"({DataFile.describe(texts)}).\n"
            "Keep one kind in a folder, or mix them with data.path=[a,b]."
        )
    return tokens


def _is_backup(file: Path) -> bool:
    of = _BACKUP_OF.fullmatch(file.name)
    return bool(_BACKUP.fullmatch(file.name) or (of and file.with_name(of[1]).is_file()))


def _digest(file: DataFile) -> bytes:
    with file.open() as stream:
        return hashlib.file_digest(cast(Any, stream), "sha256").digest()
