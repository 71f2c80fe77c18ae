"""Finds a model's files, in a local folder or on the hub, and reads and writes them."""

import importlib
import json
import re
from collections.abc import Iterable
from pathlib import Path
from types import ModuleType
from typing import Any

from orthotrain.errors import UsageError
from orthotrain.extras import import_extra

Files = dict[str, bytes]  # the content of each file, by its path within a model's folder

SOURCE = "source"  # a checkpoint's folder for the files that came with its model and its tokenizer
MODEL_FILES = "config.json", "generation_config.json"

_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)


def find_file(source: str, name: str) -> Path | None:
    """The file `name` of a folder or a hub repository, or None if it has no such file."""
    folder = Path(source).expanduser()
    if folder.is_dir():
        return folder / name if (folder / name).is_file() else None
    if folder.exists():
        raise UsageError(f"{source} is a file. Name the folder that holds {name}.")
    if source.startswith("runs/") or source.endswith(".json") or not _HUB_NAME.fullmatch(source):
        raise UsageError(f"{source} doesn't exist (looked for {folder.absolute()}).")

    hub = import_extra("huggingface_hub", f"{source} is not a local folder, and fetching it")
    try:
        return Path(hub.hf_hub_download(source, name))
    except Exception as error:  # the HTTP library, and so its errors, vary with the hub's version
        if _is_absent(error, hub, source, name):
            return None
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise UsageError(
            f"{source} is not a local folder, and the hub didn't give its {name}: {cause}\n"
            "Check the name and the network. A gated model needs `hf auth login` first."
        ) from error


def _is_absent(error: Exception, hub: ModuleType, source: str, name: str) -> bool:
    """Whether the repository lacks the file, as opposed to being out of reach."""
    errors = importlib.import_module("huggingface_hub.errors")
    if not isinstance(error, errors.LocalEntryNotFoundError):
        return isinstance(error, errors.EntryNotFoundError)
    # Offline, a file counts as absent if the cache has other files of the repository.
    if isinstance(error.__cause__, errors.OfflineModeIsEnabled):
        return any(hub.try_to_load_from_cache(source, f) for f in ("config.json", "tokenizer.json"))
    # A mirror reports a missing file with a bare 404, and the cache records an earlier 404.
    status = getattr(getattr(error.__cause__, "response", None), "status_code", None)
    return status == 404 or hub.try_to_load_from_cache(source, name) is not None


def read_files(source: str | Path, names: Iterable[str]) -> Files:
    """Those of `names` that a folder or a hub repository has."""
    paths = {name: find_file(str(source), name) for name in dict.fromkeys(names)}
    try:
        return {name: path.read_bytes() for name, path in paths.items() if path}
    except OSError as error:
        raise UsageError(f"{error.filename} can't be read: {error.strerror}.") from error


def read_folder(folder: Path) -> Files:
    """Every file under `folder`, or none if there is no such folder."""
    paths = sorted(path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


def write_files(folder: Path, files: Files) -> None:
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise UsageError(f"{path} can't be read as JSON: {error}.") from error
    if not isinstance(content, dict):
        raise UsageError(f"{path} must hold a JSON object, not a {type(content).__name__}.")
    return content


def write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_bytes(json_bytes(content))


def json_bytes(content: dict[str, Any]) -> bytes:
    return (json.dumps(content, indent=2, ensure_ascii=False) + "\n").encode()
