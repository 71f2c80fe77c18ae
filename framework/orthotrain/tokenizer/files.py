"""Finds the tokenizer that a name or a path stands for, and loads it."""

import json
from pathlib import Path
from typing import Any

from orthotrain.errors import UsageError
from orthotrain.hub import (
    MODEL_FILES,
    Files,
    carried_files,
    find_file,
    read_files,
    read_json,
    split_revision,
)
from orthotrain.system.extras import import_extra
from orthotrain.tokenizer.base import PLAIN_CONFIG, Tokenizer
from orthotrain.tokenizer.builtin import ByteTokenizer, IdTokenizer
from orthotrain.tokenizer.library import LibraryTokenizer

# These files can add to a tokenizer.json or overrule it, so Transformers loads a folder with any.
SIDE_FILES = (
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
)


def load_tokenizer(name: str | Path) -> Tokenizer:
    """`bytes`, a tokenizer.json, a folder that holds one, a run, a checkpoint, or a hub name."""
    if name == "bytes":
        return ByteTokenizer()
    local = Path(name).expanduser()
    # All of a run's checkpoints have the same tokenizer.
    local = max(local.glob("checkpoints/step-*/tokenizer.json"), default=local)
    source = str(local.parent if local.is_file() else local if local.is_dir() else name)
    path = local if local.is_file() else find_file(source, "tokenizer.json")
    if path and (path.parent / "checkpoint.json").exists():
        return _from_checkpoint(path)
    side_files = read_files(source, SIDE_FILES)
    if path:
        definition = read_json(path)
        own = _builtin_tokenizer(definition)
        if not side_files:
            return own or LibraryTokenizer(path, definition, {}, {})
        if own and list(side_files) == ["tokenizer_config.json"]:
            config = find_file(source, "tokenizer_config.json")
            if config and (saved := _as_saved(definition, read_json(config))):
                return saved
    return _from_transformers(source, path, side_files)


def _builtin_tokenizer(definition: dict[str, Any]) -> Tokenizer | None:
    """The byte or id tokenizer that has this definition, if any. Neither needs a library."""
    model = definition.get("model")
    size = len(model.get("vocab") or ()) if isinstance(model, dict) else 0
    candidates = ByteTokenizer(), IdTokenizer(size)
    return next((own for own in candidates if definition == own.definition()), None)


def _as_saved(definition: dict[str, Any], settings: dict[str, Any]) -> Tokenizer | None:
    """The byte or id tokenizer whose `save` wrote these two files, if any."""
    own = _builtin_tokenizer(definition)
    if isinstance(own, IdTokenizer):
        own.characters = str(settings.get("characters", ""))
    return own if own and settings == PLAIN_CONFIG | own.settings() else None


def _from_checkpoint(path: Path) -> Tokenizer:
    """Reads what `save` wrote, so a run keeps its ids whichever Transformers is installed."""
    definition, settings = read_json(path), read_json(path.with_name("tokenizer_config.json"))
    if own := _as_saved(definition, settings):
        return own
    carried = carried_files(path.parent)
    files = {name: content for name, content in carried.items() if name not in MODEL_FILES}
    return LibraryTokenizer(path, definition, settings, files)


def _from_transformers(source: str, path: Path | None, side_files: Files) -> Tokenizer:
    """The tokenizer that `AutoTokenizer` builds. `path` is its tokenizer.json, if it has one."""
    lacking = f"{source} has no tokenizer.json, and no older vocabulary that Transformers reads"
    if not (path or side_files or find_file(source, "config.json")):
        raise UsageError(f"{lacking}.")
    transformers = import_extra("transformers", f"The tokenizer of {source}")
    options = {"tokenizer_file": str(path)} if path and path.name != "tokenizer.json" else {}
    repository, revision = split_revision(source)
    try:
        theirs = transformers.AutoTokenizer.from_pretrained(
            repository, revision=revision, trust_remote_code=False, **options
        )
    except Exception as error:  # each kind of bad file raises a different type
        what = f"Transformers can't load the tokenizer of {source}" if path else lacking
        raise UsageError(f"{what}: {type(error).__name__}: {str(error).strip()}") from error
    vocabulary = read_files(source, theirs.vocab_files_names.values())
    if path:
        vocabulary["tokenizer.json"] = path.read_bytes()
    if not vocabulary:  # Transformers then builds a tokenizer of special tokens alone
        raise UsageError(f"{lacking}.")
    if not hasattr(theirs, "backend_tokenizer"):
        raise UsageError(
            f"{source} has a {type(theirs).__name__}, which the tokenizers library can't run. "
            "Use a tokenizer that has a tokenizer.json."
        )

    templates, names = theirs.chat_template, []
    if isinstance(templates, dict):
        names = [f"additional_chat_templates/{name}.jinja" for name in sorted(templates)]
        templates = [{"name": name, "template": templates[name]} for name in sorted(templates)]
    settings = theirs.special_tokens_map | {
        "additional_special_tokens": [str(token) for token in theirs.extra_special_tokens],
        "split_special_tokens": theirs.split_special_tokens,
        "sanitize_control_tokens": getattr(theirs, "sanitize_control_tokens", False),
        "chat_template": templates,
    }
    definition = json.loads(theirs.backend_tokenizer.to_str())
    files = vocabulary | side_files | read_files(source, names)
    return LibraryTokenizer(source, definition, settings, files)
