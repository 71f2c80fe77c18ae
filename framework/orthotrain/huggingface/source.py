"""The config.json and generation_config.json of the model that a run started from."""

import json
import logging
from typing import Any

from orthotrain.hub import MODEL_FILES, Files, json_bytes
from orthotrain.tokenizer import IdTokenizer, Tokenizer

log = logging.getLogger(__name__)


def stop_ids(source: Files) -> list[int]:
    """The ids at which Transformers' `generate` stops."""
    content = source.get("generation_config.json") or source.get("config.json") or b"{}"
    ids = json.loads(content).get("eos_token_id")
    return [] if ids is None else [int(one) for one in (ids if isinstance(ids, list) else [ids])]


def with_stop_ids(source: Files, tokenizer: Tokenizer, ids: list[int]) -> Files:
    """`source`, such that `generate` stops at these ids too. It is empty for a run from scratch."""
    own = stop_ids(source) if source or tokenizer.end is None else [tokenizer.end]
    if not (lacking := [one for one in ids if one not in own]):
        return source
    stops = {"eos_token_id": own + lacking}
    # Without a generation_config.json, Transformers takes its settings from the config.json.
    has_only_config = "config.json" in source and "generation_config.json" not in source
    name = "config.json" if has_only_config else "generation_config.json"
    return source | {name: json_bytes(json.loads(source.get(name, "{}")) | stops)}


def special_ids(tokenizer: Tokenizer) -> dict[str, Any]:
    """The start and end ids for config.json. Its defaults, 1 and 2, are often ordinary tokens."""
    return {"bos_token_id": next(iter(tokenizer.start), None), "eos_token_id": tokenizer.end}


def for_other_tokenizer(source: Files, tokenizer: Tokenizer) -> Files:
    """`source`, for a run whose tokenizer didn't come with the model.

    The model's special ids are kept if the tokenizer's end token is one of its stop ids, or if the
    corpus is bare ids. Otherwise they would mean other tokens, so the tokenizer's replace them.
    """
    if not source or isinstance(tokenizer, IdTokenizer) or tokenizer.end in stop_ids(source):
        return source
    log.info("The tokenizer is not the model's own, so its start and end ids replace the model's.")
    ids = special_ids(tokenizer) | {"pad_token_id": None}
    return {
        name: json_bytes(json.loads(source[name]) | ids) for name in MODEL_FILES if name in source
    }
