"""A run's folder: who may train in it, and the JSON files that describe it."""

import json
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from copy import deepcopy
from dataclasses import asdict
from pathlib import Path
from typing import Any

from filelock import Timeout

from orthotrain.config import Config, as_typed
from orthotrain.errors import RunFailed, UsageError
from orthotrain.locks import lock_on

CONFIG, RESULT, LOG, LOCK = "config.json", "result.json", "train.log", ".lock"
CHECKPOINTS, MANIFEST, ATTEMPT = "checkpoints", "checkpoint.json", ".attempt"


def write_json(path: Path, value: Any) -> None:
    """A reader finds the old file or the new one, never a part."""
    draft = path.with_name(f".{path.name}.partial")
    draft.write_text(json.dumps(value, indent=2, default=str) + "\n", encoding="utf-8")
    draft.replace(path)


def read_json(path: Path) -> dict[str, Any]:
    """The object in a file, or an empty one if the file is missing or damaged."""
    with suppress(OSError, ValueError, RecursionError):
        if isinstance(value := json.loads(path.read_bytes()), dict):
            return value
    return {}


def write_config(folder: Path, config: Config | dict[str, Any]) -> None:
    """Write config.json with absolute paths, so that the run resumes from any directory."""
    values = deepcopy(config) if isinstance(config, dict) else asdict(config)
    values["resume"] = None
    data = values.get("data", {})  # a refused job may have no settings
    paths = [(data, key) for key in ("path", "val_path", "tokenizer", "cache_dir")]
    for section, key in *paths, (values, "init_from"):
        if key in section:
            section[key] = _absolute(section[key])
    write_json(folder / CONFIG, values)


def _absolute(value: Any) -> Any:
    if isinstance(value, list):
        return [_absolute(item) for item in value]
    is_path = isinstance(value, str | Path) and value not in ("", "bytes") and Path(value).exists()
    return str(Path(value).absolute()) if is_path else value


def read_config(folder: Path) -> Config:
    """The config of a run that is to be resumed."""
    refuse_other_folder(folder)
    if not (folder / CONFIG).is_file():
        raise UsageError(
            f"resume={folder} is not a run's folder: it has no {CONFIG}.\n"
            "Name the folder that holds result.json, or leave resume out to start a new run."
        )
    try:
        return Config.from_dict(read_json(folder / CONFIG) | {"resume": str(folder)})
    except (KeyError, TypeError) as error:
        raise UsageError(
            f"{folder / CONFIG} is damaged, or is a later version's ({error!r}).\n"
            f"Give the run's settings again, with resume=auto {as_typed('hydra.run.dir', folder)}"
        ) from error


def refuse_other_folder(folder: Path) -> None:
    """Checkpoints and Hugging Face models have a config.json too, which a run would overwrite."""
    if (folder / MANIFEST).exists():
        raise UsageError(
            f"{folder} is one checkpoint, and not a run's folder.\nName the folder that holds "
            f"{RESULT}, or start a new run from these weights: {as_typed('init_from', folder)}"
        )
    is_ours = (folder / RESULT).exists() or "trainer" in read_json(folder / CONFIG)
    if (folder / CONFIG).exists() and not is_ours:
        raise UsageError(
            f"{folder} has a {CONFIG} that is not a run's, and training there would overwrite it.\n"
            "Use another folder. To start from a model's weights, name it in init_from."
        )


def refuse_second_folder(resumed: Path, folder: Path, setting: str) -> None:
    if resumed.expanduser().resolve() != folder.expanduser().resolve():
        raise UsageError(
            f"resume={resumed} goes on in that folder, so {setting}={folder} can't be used.\n"
            f"Leave {setting} out. To branch off, copy the run's folder and resume the copy, or "
            "start from its weights with init_from."
        )


def holds_a_run(folder: Path) -> bool:
    """Whether a new run would overwrite one. An attempt that failed before step 1 is no loss."""
    result = read_json(folder / RESULT)
    never_began = result.get("status") in ("declined", "failed") and not result.get("steps")
    # The best checkpoint of step 0 is only a copy of the weights in `init_from`.
    saved = [one for one in folder.glob(f"{CHECKPOINTS}/*") if one.name != "best-00000000"]
    return bool(saved) or (bool(result) and not never_began)


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Hold the folder's lock. The system frees it when its holder dies, so it is never stale."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = lock_on(folder / LOCK)
        lock.acquire(timeout=1)  # `report` holds it for an instant
    except Timeout as error:
        raise UsageError(
            f"Another process is already training in {folder}, and holds its lock.\n"
            "Wait for it, stop it, or use another folder."
        ) from error
    except OSError as error:
        raise UsageError(f"A run can't be written to {folder}: {error.strerror}.") from error
    try:
        yield
    finally:
        lock.release()


def is_locked(folder: Path) -> bool:
    lock = lock_on(folder / LOCK)
    try:
        lock.acquire(timeout=0)
    except OSError:  # a Timeout, or a folder that we may only read
        return True
    lock.release()
    return False


class FolderLost(RunFailed):
    """The run's path no longer leads to its folder, so nothing more may be written there."""


@contextmanager
def watching_folder(folder: Path) -> Iterator[Callable[[], None]]:
    """Gives a function that raises `FolderLost` once the folder has been moved or deleted."""
    file, mark = folder / ATTEMPT, os.urandom(8).hex().encode()

    def check() -> None:
        with suppress(FileNotFoundError, NotADirectoryError):
            if file.read_bytes() == mark:
                return
        raise FolderLost(
            f"{folder} was moved, deleted or taken over while the run was training in it.\n"
            "If you moved it, go on from its last checkpoint with resume=NEW_PLACE."
        )

    file.write_bytes(mark)
    try:
        yield check
    finally:
        with suppress(FolderLost, OSError):
            check()
            file.unlink()
