"""Lists the files of a corpus, and tells from their names which ones are held out."""

import hashlib
import json
import logging
import os
import re
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path

from orthotrain.data.formats import TOKENS, Unpacked, format_of, has_rows, uncompressed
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
_PROGRAMS = ".py", ".ipynb", ".sh", ".yaml", ".yml", ".js", ".ts", ".c", ".h", ".cpp", ".rs", ".go"

# The words of Hugging Face's folders, and two more that can only mean one thing.
_SPLIT_OF_WORD = (
    dict.fromkeys(("train", "training"), "train")
    | dict.fromkeys(("validation", "valid", "val", "dev", "heldout", "holdout"), "val")
    | dict.fromkeys(("test", "testing", "eval", "evaluation"), "test")
)
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")


def corpus_files(path: Path, setting: str) -> list[Path]:
    """The file itself, or a folder's files in order of name: all of tokens, or none."""
    files = [path]
    if path.is_dir():
        found = list(walk(path, _entries))
        files = _tokens_or_text([file for file in found if not _is_backup(file)], path, setting)
        if others := sorted(set(found).difference(files)):
            log.info("Passing over %s, which is not part of the data set.", describe_files(others))
    if not files:
        raise UsageError(f"{setting} is an empty folder, or holds only hidden files and runs.")
    for file in files:
        if not file.is_file():
            raise UsageError(f"{file} is missing, or is a broken link, a pipe or a device.")
    return files


def splits_by_name(folder: Path, files: list[Path]) -> dict[Path, str]:
    """The split of each file: train, val or test.

    Either every path names one split, or else those that name one are called just val or test.
    """
    paths = {file: file.relative_to(folder) for file in files}
    named = {file: splits_named(path) for file, path in paths.items()}
    if all(len(splits) == 1 for splits in named.values()):
        return {file: splits.pop() for file, splits in named.items()}
    split = dict.fromkeys(files, "train")
    for file, path in paths.items():
        word = path.parts[0].partition(".")[0].rstrip("-_ 0123456789")
        is_plain = not _is_data_set(file)
        if named[file] == {_SPLIT_OF_WORD.get(word if is_plain else word.lower())} != {"train"}:
            split[file] = named[file].pop()
        elif splits_named(path, titles=not is_plain):
            other = next((one for one in files if not splits_named(paths[one])), None)
            raise UsageError(
                f"The names in {folder} don't say clearly what is held out: {path} names "
                + " and ".join(sorted(named[file]))
                + (f", but {paths[other]} names no split" if other else "")
                + ".\nHave one of train, val and test in every path, or name the files in "
                "data.path and data.val_path. If the names mean nothing, set "
                "data.splits_by_name=false."
            )
    return split


def splits_named(path: Path, *, titles: bool = True) -> set[str]:
    """The splits that the words of a path name. The name of a program, as in eval.py, names none.

    Without `titles`, a word with a capital doesn't count in a name of several, as in Val_Kilmer.
    """
    splits = set()
    for name in path.parts[:-1] if format_of(path) in _PROGRAMS else path.parts:
        words = {word.lower() for word in _WORD.findall(name.partition(".")[0])}
        is_phrase = len(words - {"set", "data", "split"}) > 1
        for word in _WORD.findall(name):
            if titles or not (is_phrase and word.istitle()):
                splits.add(_SPLIT_OF_WORD.get(re.sub("(set|data)$", "", word.lower())))
    return set(filter(None, splits))


def without_copies(files: list[Path]) -> list[Path]:
    """Each file's content once, since a copy in the last tenth would be trained on too."""
    sizes = Counter(file.stat().st_size for file in files)
    originals: dict[object, Path] = {}  # by name without its format, and by size and first bytes
    kept = []
    for file in files:
        name = uncompressed(file.absolute())
        namesake = originals.setdefault(name.with_suffix("") if _is_data_set(name) else name, file)
        original, size = namesake, file.stat().st_size
        if original is file and size and sizes[size] > 1 and format_of(file) not in TOKENS:
            with file.open("rb") as stream:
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


def without_descriptions(files: list[Path]) -> list[Path]:
    """The files of a data set, without its README and the like."""
    return [file for file in files if not is_description(file)] or files


def is_description(file: Path) -> bool:
    return bool(_DESCRIPTION.fullmatch(file.name))


def describe_files(files: list[Path]) -> str:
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


def _tokens_or_text(files: list[Path], folder: Path, setting: str) -> list[Path]:
    """A folder's token files if it has any, since its text is what they were made from."""
    tokens = [file for file in files if format_of(file) in TOKENS]
    has_train = any("train" in splits_named(x.relative_to(folder)) for x in tokens or files)
    if not tokens:
        if any(has_rows(x) and "train" in splits_named(x.relative_to(folder)) for x in files):
            files = [x for x in files if x.parent != folder or format_of(x) not in _PROGRAMS]
        # In a folder of plain text with no splits, a README is one more document.
        is_data_set = has_train or any(map(_is_data_set, files))
        return without_descriptions(files) if is_data_set else files
    others = (*TOKENS, *_BESIDE_TOKENS)
    texts = [file for file in files if not (format_of(file) in others or is_description(file))]
    if texts and not has_train:
        raise UsageError(
            f"{setting} holds both tokens ({describe_files(tokens)}) and text "
            f"({describe_files(texts)}).\n"
            "Keep one kind in a folder, or mix them with data.path=[a,b]."
        )
    return tokens


def _is_data_set(file: Path) -> bool:
    """Whether a program wrote it, unlike plain text, which a person may have named."""
    return has_rows(file) or format_of(file) in TOKENS or file != uncompressed(file)


def _is_backup(file: Path) -> bool:
    of = _BACKUP_OF.fullmatch(file.name)
    return bool(_BACKUP.fullmatch(file.name) or (of and file.with_name(of[1]).is_file()))


def _digest(file: Path) -> bytes:
    with file.open("rb") as raw:
        return hashlib.file_digest(Unpacked(file, raw, lambda _: None), "sha256").digest()
