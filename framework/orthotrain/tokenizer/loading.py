"""Finds the tokenizer that a name or a path stands for."""

from pathlib import Path

from orthotrain.errors import UsageError
from orthotrain.files import read_json
from orthotrain.registry import Registry, default_registry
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
        raise UsageError("\n".join([f"No plugin opens the tokenizer {name}.", *registry.problems]))
    return found
