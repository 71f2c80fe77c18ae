"""Finds the tokenizer that a name or a path stands for."""

import contextlib
import hashlib
import tempfile
from pathlib import Path

from orthotrain.files import SOURCE, json_bytes, read_json, write_files
from orthotrain.registry import Registry, default_registry
from orthotrain.system.caches import cache_folder
from orthotrain.tokenizer.base import Tokenizer
from orthotrain.tokenizer.builtin import ByteTokenizer, builtin_tokenizer


def load_tokenizer(name: str | Path, *, registry: Registry | None = None) -> Tokenizer:
    """`bytes`, a run, a checkpoint, or what a plugin opens: a tokenizer.json or a hub name."""
    if name == "bytes":
        return ByteTokenizer()
    path = Path(name).expanduser()
    # All of a run's checkpoints have the same tokenizer.
    path = max((x.parent for x in path.glob("checkpoints/step-*/tokenizer.json")), default=path)
    if (path / "checkpoint.json").exists():
        name, saved = path, (path / x for x in ("tokenizer.json", "tokenizer_config.json"))
        if own := builtin_tokenizer(*map(read_json, saved)):
            return own
    registry = registry or default_registry()
    found: Tokenizer = registry.first_answer("orthotrain_tokenizer", Tokenizer, name=str(name))
    if not found:
        raise registry.not_found(f"No plugin opens the tokenizer {name}.")
    return found


def cached_copy(tokenizer: Tokenizer, cache_dir: str | None) -> str:
    """A name under which any process loads it: a folder like a checkpoint, with no weights."""
    files = {f"{SOURCE}/{name}": content for name, content in tokenizer.source_files().items()}
    files["checkpoint.json"] = json_bytes({"crc32": dict.fromkeys(files)})
    digest = hashlib.sha256(repr([tokenizer.definition(), tokenizer.settings(), files]).encode())
    folder = cache_folder(cache_dir) / "tokenizers" / digest.hexdigest()[:32]
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            tokenizer.save(draft := Path(scratch, "draft"))
            write_files(draft, files)
            with contextlib.suppress(OSError):  # another job has just made it
                draft.rename(folder)
    return str(folder)
