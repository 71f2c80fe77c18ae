"""Finds the config and the class that a subject's name stands for. It reads only config.json."""

import difflib
import inspect
import json
import re
from pathlib import Path
from typing import Any

import transformers

from orthotrain import UsageError
from orthotrain_transformers.heads import HEADS, classes_of
from orthotrain_transformers.huggingface.hub import find_file
from orthotrain_transformers.library import error_summary, text_part

_TARGETS = ("labels", "start_positions", "return_loss", "bool_masked_pos")


def load(name: str) -> tuple[Any, Any]:
    """The full-size config and the class of a name such as `llama` or `runs/tuned:classifier`."""
    source, _, head = name.rpartition(":")
    if head not in HEADS:
        if source in transformers.CONFIG_MAPPING:
            raise UsageError(f"{head} is not a head. The heads are {', '.join(HEADS)}.")
        source, head = name, ""
    config = _config(source)
    known = {x: classes_of(x).get(config.model_type) for x in HEADS}
    heads = {x: class_name for x, class_name in known.items() if class_name}
    others = f" Name one of its heads, as in {source}:{next(iter(heads), '')}: {', '.join(heads)}."
    lacks = f"Transformers {transformers.__version__} has no"
    if config.architectures and not head:
        kind: Any = getattr(transformers, str(config.architectures[0]), None)
        if transformers.PreTrainedModel not in getattr(kind, "__mro__", ()):
            problem = f"{source} is a {config.architectures[0]}, and {lacks} such class."
            raise UsageError(problem + others * bool(heads))
        if not any(x in inspect.signature(kind.forward).parameters for x in _TARGETS):
            problem = f"{source} is a {kind.__name__}, which has no loss to gate."
            raise UsageError(problem + others * bool(heads))
        return config, kind
    if not head and getattr(config, "is_decoder", False) and "causal" in heads:
        head = "causal"
    if not (class_name := heads.get(head or next(iter(heads), ""))):
        problem = f"{lacks} {head or 'known'} head for the type {config.model_type}."
        raise UsageError(problem + others * bool(heads))
    return config, getattr(transformers, class_name)


def completed(config: Any, kind: Any) -> Any:
    """The config, or its text part, with what the class needs to be trained on a batch."""
    if kind.config_class is type(text_part(config)):
        config = text_part(config)
    is_causal = kind.__name__ == classes_of("causal").get(config.model_type)
    if is_causal and hasattr(config, "is_decoder"):
        config.is_decoder = True
    if getattr(text_part(config), "pad_token_id", None) is None:
        text_part(config).pad_token_id = 0
    if getattr(config, "vocab_size", 0) is None:  # a model of sound leaves it to the tokenizer
        config.vocab_size = 32
    if config.is_encoder_decoder and getattr(config, "decoder_start_token_id", None) is None:
        # Not the padding token, which a decoder may mask, leaving its first row nothing to read.
        config.decoder_start_token_id = int(text_part(config).pad_token_id == 0)
    return config


def _config(source: str) -> Any:
    path = Path(source).expanduser()
    if source and (path / "config.json").is_file():
        return read_config(path / "config.json", source)
    if source in transformers.CONFIG_MAPPING:
        try:
            return transformers.CONFIG_MAPPING[source]()
        except Exception as error:
            raise UsageError(
                f"{source} has no default config, so name a model of that type: "
                f"{error_summary(error)}"
            ) from error
    if path.is_file():
        return read_config(path, source)
    if source and path.is_dir():
        raise UsageError(f"The folder {source} has no config.json.")
    if re.fullmatch(r"\w[\w.-]*/\w[\w.-]*(@\w[\w./-]*)?", source):
        return read_config(_download(source), source)
    close = difflib.get_close_matches(source.lower(), list(transformers.CONFIG_MAPPING.keys()))
    raise UsageError(
        f"{source!r} is not a folder, a hub name (owner/model) or a model type of Transformers "
        f"{transformers.__version__}." + (f" Did you mean {' or '.join(close)}?" if close else "")
    )


def _download(name: str) -> Path:
    if path := find_file(name, "config.json"):
        return path
    raise UsageError(f"{name} has no config.json on the hub.")


def read_config(path: Path, source: str) -> Any:
    try:
        model_type = json.loads(path.read_bytes())["model_type"]
        if model_type in transformers.CONFIG_MAPPING:
            return transformers.CONFIG_MAPPING[model_type].from_json_file(path)
    except Exception as error:  # a config's class may raise anything on a field that it dislikes
        problem = f"The config of {source} isn't a Transformers config. {error_summary(error)}"
        raise UsageError(problem) from error
    raise UsageError(
        f"{source} has the model type {model_type!r}, which Transformers "
        f"{transformers.__version__} lacks, and orthotrain never runs a repository's own code."
    )
