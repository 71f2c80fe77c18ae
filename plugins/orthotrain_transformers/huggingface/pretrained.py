"""Reads a Hugging Face model for `init_from`."""

import json
import logging
from dataclasses import replace
from functools import cached_property, partial, reduce
from importlib import import_module
from pathlib import Path
from typing import Any, cast

import torch
from safetensors import SafetensorError
from torch import Tensor

from orthotrain import (
    LazyTensors,
    ModelConfig,
    ModelSource,
    Tokenizer,
    UsageError,
    import_extra,
    load_tokenizer,
)
from orthotrain.files import MODEL_FILES, Files, parse_json, read_json
from orthotrain_transformers.huggingface.hub import find_file, read_files, refuse_half_cached
from orthotrain_transformers.huggingface.llama import (
    FAMILIES,
    from_transformers,
    unsupported,
    weight_layout,
    with_defaults,
)

log = logging.getLogger("orthotrain.transformers")

_TOKENIZER_FILES = "tokenizer.json", "tokenizer.model", "vocab.json"
_FLOATS = torch.float64, torch.float32, torch.float16, torch.bfloat16
_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"
_UNTIED = (
    "%s has tie_word_embeddings=true, but its %s differs from its embedding, so the two are not "
    "tied."
)


def open_pretrained(source: str) -> ModelSource:
    """As our decoder if that computes the same, and otherwise as Transformers' own module."""
    config = _config_of(source)
    if config.get("auto_map") and str(config.get("model_type")) in FAMILIES:
        raise UsageError(
            f"{source} names code of its own in auto_map, which may compute something other than "
            f"a {config['model_type']}, and orthotrain never runs a repository's own code."
        )
    return (OtherFamily if unsupported(with_defaults(config)) else Pretrained)(source)


def _config_of(source: str) -> dict[str, Any]:
    path = find_file(source, "config.json")
    if path is None:
        if Path(source, "adapter_config.json").expanduser().is_file():
            raise UsageError(
                f"{source} holds only an adapter. Name the run that made it, or a merged export."
            )
        refuse_half_cached(source, "config.json")
        raise UsageError(
            f"{source} has no config.json. Name a run's folder, or a Hugging Face model's "
            "folder or hub name."
        )
    return read_json(path)


def untied(config: dict[str, Any]) -> dict[str, Any]:
    """A model with a vision tower has the setting twice."""
    text = {"text_config": untied(config["text_config"])} if config.get("text_config") else {}
    return config | text | {"tie_word_embeddings": False}


def _in_one_dtype(stored: LazyTensors, names: list[str]) -> list[Tensor]:
    """Of at most 32 bits."""
    views = [stored[name] for name in names]
    dtype = reduce(torch.promote_types, (x.dtype for x in views))
    return [x.to(torch.float32 if dtype == torch.float64 else dtype) for x in views]


class HubSource(ModelSource):
    """A local folder or a hub name. Only config.json is fetched until more is asked for."""

    def __init__(self, source: str | Path) -> None:
        self.source, self._config = str(source), _config_of(str(source))

    def model_files(self) -> Files:
        """Its config.json and generation_config.json, which an export carries over."""
        files = read_files(self.source, MODEL_FILES)
        for name, content in files.items():
            parse_json(content, f"{self.source}/{name}")
        return files

    def tokenizer(self) -> Tokenizer | None:
        """Its tokenizer, or None for a local folder that was saved without one."""
        folder = Path(self.source).expanduser()
        if folder.is_dir() and not any((folder / name).exists() for name in _TOKENIZER_FILES):
            return None
        if not any(find_file(self.source, name) for name in _TOKENIZER_FILES):
            refuse_half_cached(self.source, *_TOKENIZER_FILES)
        if not find_file(self.source, "tokenizer_config.json"):  # it has the special tokens
            refuse_half_cached(self.source, "tokenizer_config.json")
        return load_tokenizer(self.source)

    def weights(self) -> dict[str, Tensor]:
        return dict(self.lazy_weights())

    def _stored(self) -> LazyTensors:
        """The tensors by their names in the files."""
        stored = LazyTensors({})
        for path in self._weight_files():
            try:
                stored.readers |= LazyTensors.in_files([path]).readers
            except (SafetensorError, OSError) as error:
                raise UsageError(f"{path} is damaged or cut short: {error}.") from error
        return stored

    def _weight_files(self) -> list[Path]:
        if single := find_file(self.source, "model.safetensors"):
            return [single]
        index = find_file(self.source, "model.safetensors.index.json")
        if index is None:
            refuse_half_cached(self.source, "model.safetensors", "model.safetensors.index.json")
            raise UsageError(
                f"{self.source} has no model.safetensors, and orthotrain never unpickles a "
                "pytorch_model.bin. Load it in Transformers and call save_pretrained to convert it."
            )
        paths = []
        for name in sorted(set(read_json(index).get("weight_map", {}).values())):
            if Path(name).name != name:
                raise UsageError(f"{index} lists {name}, which is not a file beside it.")
            if not (path := find_file(self.source, name)):
                refuse_half_cached(self.source, name)
                raise UsageError(f"{self.source} lacks {name}, which {index.name} lists.")
            paths.append(path)
        return paths


class OtherFamily(HubSource):
    """Any other causal model, which runs as `CausalLM`."""

    def __init__(self, source: str) -> None:
        super().__init__(source)
        import_extra("transformers", f"{source}, which orthotrain's decoder can't be,")
        self._causal_lm = import_module("orthotrain_transformers.huggingface.causal_lm")
        self.as_trained()  # which refuses a config that can't be used

    def model_config(self, base: ModelConfig) -> ModelConfig:
        model: ModelConfig = self._causal_lm.described(self._json, base, self.source)[0]
        return model

    def as_trained(self) -> ModelConfig:
        stated, base = json.dumps(self._config), ModelConfig(dropout=0.0)
        model, context = self._causal_lm.described(stated, base, self.source)
        return replace(cast(ModelConfig, model), sequence_length=context)

    def lazy_weights(self) -> LazyTensors:
        """If Transformers must fuse or convert what the files hold, it reads all of them."""
        stored, folder = self._stored(), self._weight_files()[0].parent
        if names := self._causal_lm.stored_names(self._json, stored, self.source):
            return LazyTensors({ours: stored.readers[name] for ours, name in names.items()})
        return LazyTensors.of(self._causal_lm.read_weights(self._json, stored, folder, self.source))

    @cached_property
    def _json(self) -> str:
        """As in Transformers, a head that differs from the embedding overrules config.json."""
        stated, folder = json.dumps(self._config), self._weight_files()[0].parent
        if not self._causal_lm.has_own_head(stated, self._stored(), folder, self.source):
            return stated
        log.warning(_UNTIED, self.source, "head")
        return json.dumps(untied(self._config))


class Pretrained(HubSource):
    """A model that `Decoder` can be."""

    def __init__(self, source: str | Path) -> None:
        super().__init__(source)
        self._config = with_defaults(self._config)
        self._shape = from_transformers(self._config, ModelConfig(), self.source)

    def model_config(self, base: ModelConfig) -> ModelConfig:
        """`base` in this model's shape. Its sequence length and dropout stay as they are."""
        model = from_transformers(self._config, base, self.source)
        return replace(model, tie_embeddings=self._is_tied)

    def as_trained(self) -> ModelConfig:
        """The model as its config.json states it, including dropout and context length."""
        dropout = self._config.get("attention_dropout") or 0.0
        length = self._config["max_position_embeddings"]
        if type(dropout) not in (int, float):
            raise UsageError(
                f"{self.source} has attention_dropout={dropout!r} in config.json. Use a number."
            )
        return replace(self._shape, dropout=0.0, attention_dropout=dropout, sequence_length=length)

    def lazy_weights(self) -> LazyTensors:
        """A state dict for `Decoder`, in the dtype that it was saved in."""
        stored = self._by_llama_names()
        if self._is_tied and _HEAD in stored:  # either name may hold the one matrix, or both may
            stored.readers.setdefault(_EMBEDDING, stored.readers.pop(_HEAD))
        unused = set(stored)

        def take(name: str, shape: tuple[int, ...]) -> str:
            if name not in stored:
                raise UsageError(f"{self.source} lacks the weight {name}.")
            own, dtype = stored.described(name)
            if own != shape or dtype not in _FLOATS:
                raise UsageError(
                    f"{self.source} has {name} as {tuple(own)} in {dtype}, "
                    f"but its config.json calls for {shape} in a float of 16 bits or more."
                )
            unused.remove(name)
            return name

        readers = {
            ours: partial(_in_one_dtype, stored, [take(*part) for part in parts.items()])
            for ours, parts in weight_layout(self.model_config(self._shape)).items()
        }
        # Old checkpoints store RoPE's frequencies, which follow from the config.
        if extra := sorted(name for name in unused if not name.endswith("rotary_emb.inv_freq")):
            raise UsageError(
                f"{self.source} has {len(extra)} weights that its config.json doesn't account "
                f"for, such as {extra[0]}."
            )
        return LazyTensors(readers)

    @cached_property
    def _is_tied(self) -> bool:
        """As in Transformers, a head that differs from the embedding overrules config.json."""
        if not self._shape.tie_embeddings:
            return False
        stored = self._by_llama_names()
        if not {_EMBEDDING, _HEAD} <= stored.keys():
            return True
        if torch.equal(*_in_one_dtype(stored, [_EMBEDDING, _HEAD])):
            return True
        log.warning(_UNTIED, self.source, _HEAD)
        return False

    def _by_llama_names(self) -> LazyTensors:
        """By the names in a `LlamaForCausalLM`. A `LlamaModel` saves them without the prefix."""
        bare = "embed_tokens.", "layers.", "norm."
        readers = self._stored().readers.items()
        return LazyTensors({"model." * name.startswith(bare) + name: x for name, x in readers})
