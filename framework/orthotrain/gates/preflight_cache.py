"""Remembers that a preflight passed, until the code or the shapes change."""

import hashlib
import json
import sys
from collections.abc import Iterable
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from orthotrain.runs.folder import json_or_empty, write_json

SOURCES = ".py", ".c", ".cc", ".cpp", ".cu", ".cuh", ".h", ".hpp", ".ptx", ".cubin", ".so"

# Each loaded file's size and times when this process first looked at it. If the file is edited
# later, as often happens while a notebook is open, the process still runs the old code. Its pass
# must not then count for the new code.
_first_stamps: dict[str, list[int] | None] = {}


class CachedPass:
    """The record, in `folder`, that the code of `modules` has passed with the settings in `recipe`.

    The file's name comes from the recipe and from the source of the modules' packages. It lists
    every other module that was loaded, so a change to any code that they use invalidates it too.
    """

    def __init__(self, folder: Path, recipe: Any, modules: Iterable[str]) -> None:
        packages = sorted({module.partition(".")[0] for module in modules})
        versions = version("orthotrain"), torch.__version__, sys.version, sys.prefix
        digest = hashlib.sha256(json.dumps([recipe, versions], default=repr).encode())
        for file in (file for package in packages for file in _sources(package)):
            digest.update(bytes(file) + file.read_bytes())
        self.path = folder / "preflight" / f"{digest.hexdigest()[:32]}.json"
        _loaded_stamps()  # now, since a file may be edited while preflight runs

    def holds(self) -> bool:
        stamps, loaded = json_or_empty(self.path), _loaded_files()
        for name, (file, was) in stamps.items():
            now = _stamp(file)
            # A library may load a module from a temporary file, so one that is gone proves nothing.
            if now and (now != was or loaded.get(name, file) != file):
                return False
        return bool(stamps)

    def remember(self) -> None:
        with suppress(OSError):  # with no cache, the next run only has to check again
            self.path.parent.mkdir(parents=True, exist_ok=True)
            write_json(self.path, _loaded_stamps())


def _loaded_stamps() -> dict[str, tuple[str, list[int] | None]]:
    """Each loaded module's file, with the stamp that it had when it was first seen."""
    files = _loaded_files()
    return {name: (x, _first_stamps.setdefault(x, _stamp(x))) for name, x in files.items()}


def _loaded_files() -> dict[str, str]:
    """Each loaded module's file, by the module's name."""
    modules = sys.modules.copy()
    files = {name: getattr(x, "__dict__", {}).get("__file__") for name, x in modules.items()}
    return {name: file for name, file in files.items() if isinstance(file, str)}


def _sources(package: str) -> list[Path]:
    module = sys.modules.get(package)
    if folders := getattr(module, "__path__", None):
        files = (file for folder in folders for file in Path(folder).rglob("*"))
        return sorted(file for file in files if file.suffix in SOURCES and file.is_file())
    file = Path(getattr(module, "__file__", None) or "")
    return [file] if file.is_file() else []


def _stamp(file: str) -> list[int] | None:
    with suppress(OSError):
        status = Path(file).stat()
        return [status.st_size, status.st_mtime_ns, status.st_ctime_ns]
    return None
