"""What a model is apart from its weights: its shape, and the configs in a checkpoint's source/.

Those are a config.json and a generation_config.json, in Hugging Face's spelling. They say where the
model stops and how long its context is.
"""

import json
import logging
from dataclasses import asdict
from typing import Any

from orthotrain.config import ModelConfig
from orthotrain.errors import UsageError
from orthotrain.files import Files, json_bytes, parse_json
from orthotrain.tokenizer import IdTokenizer, Tokenizer

log = logging.getLogger(__name__)


# The settings of a model that its weights don't fix.
INDEPENDENT_OF_WEIGHTS = "dropout", "attention_dropout", "sequence_length", "z_loss", "init_std"
CLASSES = "_target_", "block", "options"
# Keys of a config.json that say how it was saved, or that a run may rewrite in its own copy.
_BOOKKEEPING = {
    *("transformers_version", "_name_or_path", "dtype", "torch_dtype", "use_cache"),
    *("bos_token_id", "eos_token_id", "pad_token_id"),
}


def shape_of(model: ModelConfig) -> dict[str, Any]:
    """The settings that decide what its weights compute, as JSON holds them."""
    values = json.loads(json.dumps(asdict(model), default=str))
    return {name: x for name, x in values.items() if name not in INDEPENDENT_OF_WEIGHTS}


def changed_keys(then: Files, now: Files) -> list[str]:
    """Of the config.json, if there was one."""
    if "config.json" not in then:
        return []
    old, new = (parse_json(x.get("config.json", b"{}"), "config.json") for x in (then, now))
    return sorted(key for key in (old | new).keys() - _BOOKKEEPING if old.get(key) != new.get(key))


def stated_context(files: Files) -> int:
    """The context length, or 0 if none is stated."""
    config = parse_json(files.get("config.json", b"{}"), "config.json")
    return int(config.get("max_position_embeddings") or 0)


def stop_ids(files: Files) -> list[int]:
    """The ids at which generation stops."""
    name = _generation_file(files)
    ids = parse_json(files.get(name, b"{}"), name).get("eos_token_id")
    try:
        return [] if ids is None else [int(x) for x in (ids if isinstance(ids, list) else [ids])]
    except (ValueError, TypeError) as error:
        raise UsageError(f"The model has no usable eos_token_id in {name}: {error}.") from error


def with_stop_ids(files: Files, tokenizer: Tokenizer, ids: list[int]) -> Files:
    """`files`, for a model that learns to stop at these ids too. A run from scratch has none."""
    own = stop_ids(files) if files or tokenizer.end is None else [tokenizer.end]
    # A line end is also text, so it ends only the answers of the run that taught it.
    kept = [one for one in own if one in ids or not tokenizer.is_line_end(one)]
    if (stops := kept + [one for one in ids if one not in own]) == own:
        return files
    name = _generation_file(files)
    settings = parse_json(files.get(name, b"{}"), name)
    return files | {name: json_bytes(settings | {"eos_token_id": stops or None})}


def for_other_tokenizer(files: Files, tokenizer: Tokenizer) -> Files:
    """`files`, for a run whose tokenizer didn't come with the model.

    The model's special ids are kept if the tokenizer's end token is one of its stop ids, or if the
    corpus is bare ids. Otherwise they would mean other tokens, so the tokenizer's replace them.
    """
    if not files or isinstance(tokenizer, IdTokenizer) or tokenizer.end in stop_ids(files):
        return files
    log.info("The tokenizer is not the model's own, so its start and end ids replace the model's.")
    ids = tokenizer.special_ids() | {"pad_token_id": None}
    return {name: json_bytes(parse_json(content, name) | ids) for name, content in files.items()}


def _generation_file(files: Files) -> str:
    """Without a generation_config.json, Transformers takes its settings from the config.json."""
    return "config.json" if list(files) == ["config.json"] else "generation_config.json"
