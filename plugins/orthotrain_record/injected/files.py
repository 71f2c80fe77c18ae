"""Protects the user's files from a program that saves before it has been ended.

A file that it truncates, replaces or removes is first copied to `kept/`, and is put back later.
Its new checkpoints are removed, or its next start might resume from them.
"""

from __future__ import annotations

import functools
import json
import os
import shutil
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any


class FileGuard:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.began = (folder / "began").stat().st_mtime_ns
        self.is_training = False  # what is saved before there is an optimizer is data
        sys.addaudithook(self._audit)

    def saving(self, save: Callable[..., Any], keyword: str) -> Callable[..., Any]:
        """Wrap a function that writes its second argument from native code, unseen by audits."""

        @functools.wraps(save)
        def guarded(*args: Any, **kwargs: Any) -> Any:
            target = args[1] if len(args) > 1 else kwargs.get(keyword)
            name = target if isinstance(target, os.PathLike) else getattr(target, "name", target)
            if isinstance(name, (str, os.PathLike)):
                self._overwriting(Path(name).resolve())
                self._note("saved", Path(name).resolve())
            return save(*args, **kwargs)

        return guarded

    def _audit(self, event: str, args: tuple[Any, ...]) -> None:
        if event == "open":
            if args[2] & os.O_TRUNC and not isinstance(args[0], int):
                self._overwriting(_located(args[0]).resolve())
        elif event == "os.remove":
            self._keep(_located(*args))
        elif event == "os.mkdir":
            if not (path := _located(args[0], args[2])).exists():
                self._note("new", path)
        elif event == "os.rename":
            source, target = _located(args[0], args[2]), _located(args[1], args[3])
            for path in source, *(() if source.is_symlink() else source.rglob("*")):
                self._keep(path)
            self._overwriting(target)
            self._note("moved", source, target)

    def _overwriting(self, path: Path) -> None:
        if not os.path.lexists(path):
            self._note("new", path)
        elif path.lstat().st_size:  # an empty file may be a lock, which must stay the same file
            self._keep(path)

    def _keep(self, path: Path) -> None:
        if not self._is_users(path) or not (path.is_symlink() or path.is_file()):
            return
        status, copy = path.lstat(), self.folder / "kept" / path.relative_to("/")
        is_older = min(status.st_mtime_ns, status.st_ctime_ns) <= self.began
        if is_older and not os.path.lexists(copy):
            partial = self.folder / f"copy-{os.urandom(8).hex()}"
            shutil.copy2(path, partial, follow_symlinks=False)
            copy.parent.mkdir(parents=True, exist_ok=True)
            if not os.path.lexists(copy):  # or another rank was quicker, and may be writing by now
                partial.replace(copy)
            partial.unlink(missing_ok=True)

    def _note(self, event: str, *paths: Path) -> None:
        if self.is_training and self._is_users(paths[0]):
            with (self.folder / "files.jsonl").open("a") as journal:
                journal.write(json.dumps([event, *map(str, paths)]) + "\n")

    def _is_users(self, path: Path) -> bool:
        return self.folder not in (path, *path.parents) and "__pycache__" not in path.parts


def _located(name: Any, folder_fd: int | None = None) -> Path:
    """The absolute path, with links followed in all but its last part."""
    base = "" if folder_fd in (None, -1) else f"/proc/self/fd/{folder_fd}"
    path = Path(base, os.fsdecode(name))
    return path.parent.resolve() / path.name


def put_back(folder: Path) -> list[Path]:
    """Undo what the guards of an ended run saw. Returns the paths that this changed."""
    removed = _new_checkpoints(folder / "files.jsonl")
    for path in removed:
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)
    kept, restored = folder / "kept", []
    for copy in [path for path in kept.rglob("*") if path.is_symlink() or path.is_file()]:
        restored.append(original := "/" / copy.relative_to(kept))
        original.parent.mkdir(parents=True, exist_ok=True)
        if original.is_symlink() or copy.is_symlink():
            original.unlink(missing_ok=True)
        shutil.move(copy, original)
    if kept.exists():
        shutil.rmtree(kept)
    return sorted({*removed, *restored})


def _new_checkpoints(journal: Path) -> list[Path]:
    """Each file that the run made and saved tensors to, or the folder that it made for it."""
    new: set[Path] = set()
    saved: set[Path] = set()
    for line in journal.read_text().splitlines() if journal.exists() else []:
        event, *names = json.loads(line)
        path, target = Path(names[0]), Path(names[-1])
        if event == "moved":
            saved |= {target / one.relative_to(path) for one in saved if one.is_relative_to(path)}
        else:
            (new if event == "new" else saved).add(path)
    made = ([one for one in (path, *path.parents) if one in new] for path in saved if path.exists())
    return sorted({paths[-1] for paths in made if paths})
