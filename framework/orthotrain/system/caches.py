"""The folder in which orthotrain caches tokens and compiled kernels."""

import ctypes
import hashlib
import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from orthotrain.errors import UsageError


def cache_folder(setting: str | None = None) -> Path:
    """`setting`, which is `data.cache_dir`, or else $ORTHOTRAIN_CACHE, or else the user's cache."""
    home = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    folder = setting or os.environ.get("ORTHOTRAIN_CACHE") or f"{home}/orthotrain"
    try:
        return Path(folder).expanduser().absolute()
    except RuntimeError as error:
        raise UsageError(
            f"The cache can't be in {folder}, since there is no such home folder. "
            "Set data.cache_dir or ORTHOTRAIN_CACHE."
        ) from error


@contextmanager
def caching_in(setting: str | None) -> Iterator[None]:
    """If the user named a cache folder, keep kernels there too, also in child processes."""
    variables = {}
    if setting or os.environ.get("ORTHOTRAIN_CACHE"):
        folder = cache_folder(setting)
        variables["ORTHOTRAIN_CACHE"] = str(folder)
        variables["TRITON_CACHE_DIR"] = os.environ.get("TRITON_CACHE_DIR") or str(folder / "triton")
    before = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in before.items():
            os.environ.pop(name, None)
            os.environ.update({} if value is None else {name: value})


def cached_library(name: str, build: Callable[[Path], None]) -> ctypes.CDLL:
    """Load a shared library from the cache. If it is missing or damaged, `build(path)` writes it.

    `name` is a path within the cache, and must change with anything that changes the library.
    A file is named after its content's digest, since loading a damaged one would kill the process.
    """
    stem = cache_folder() / name
    for path in stem.parent.glob(f"{stem.name}-*.so"):
        if path == _named_by_content(stem, path):
            return ctypes.CDLL(str(path))
    stem.parent.mkdir(parents=True, exist_ok=True)
    # Each job builds in its own folder and then renames the file, so no job sees half of one.
    with tempfile.TemporaryDirectory(dir=stem.parent) as folder:
        build(draft := Path(folder, f"{stem.name}.so"))
        return ctypes.CDLL(str(draft.replace(_named_by_content(stem, draft))))


def _named_by_content(stem: Path, file: Path) -> Path:
    return stem.with_name(f"{stem.name}-{hashlib.sha256(file.read_bytes()).hexdigest()[:16]}.so")
