"""Reads and writes the small files that travel with a model, such as its config.json."""

import json
from pathlib import Path
from typing import Any

from orthotrain.errors import UsageError

Files = dict[str, bytes]  # the content of each file, by its path within a model's folder

SOURCE = "source"  # a checkpoint's folder for the files that came with its model and its tokenizer
MODEL_FILES = "config.json", "generation_config.json"

DEEPEST_JSON = 100  # levels of nesting; Python's own limit on recursion is not far beyond
_NESTING = {dict, list}


def carried_files(checkpoint: Path) -> Files:
    """The files under a checkpoint's source/ that its manifest lists. None may be a link."""
    files, listed = {}, read_json(checkpoint / "checkpoint.json").get("crc32", {})
    for name in sorted(one for one in listed if one.startswith(f"{SOURCE}/")):
        path = checkpoint.resolve() / name
        if path.resolve() != path:
            raise UsageError(
                f"{checkpoint} lists {name}, which leads to {path.resolve()}.\nA checkpoint's "
                "files are never taken from elsewhere. If you trust it, copy it with `cp -rL`."
            )
        files[name.removeprefix(f"{SOURCE}/")] = path.read_bytes()
    return files


def write_files(folder: Path, files: Files) -> None:
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)


def read_json(path: Path) -> dict[str, Any]:
    try:
        return parse_json(path.read_bytes(), path)
    except OSError as error:
        raise UsageError(f"{path} can't be read as JSON: {error}.") from error


def parse_json(text: bytes, name: object) -> dict[str, Any]:
    """The object in the file `name`."""
    too_deep = UsageError(f"{name} is nested more than {DEEPEST_JSON} levels deep.")
    try:
        content = json.loads(text)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise UsageError(f"{name} can't be read as JSON: {error}.") from error
    if not isinstance(content, dict):
        raise UsageError(f"{name} must hold a JSON object, not a {type(content).__name__}.")
    level: list[Any] = [content]
    for _ in range(DEEPEST_JSON):
        inner = (x for one in level for x in (one.values() if isinstance(one, dict) else one))
        if not (level := [x for x in inner if type(x) in _NESTING]):
            return content
    raise too_deep


def json_bytes(content: dict[str, Any]) -> bytes:
    return (json.dumps(content, indent=2, ensure_ascii=False) + "\n").encode()
