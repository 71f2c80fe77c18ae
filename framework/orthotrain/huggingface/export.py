"""Writes a model as a folder that `AutoModelForCausalLM` and `AutoTokenizer` load."""

import json
import logging
import shutil
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from torch import Tensor

from orthotrain.config import PRECISIONS, ModelConfig
from orthotrain.errors import UsageError
from orthotrain.hub import Files, json_bytes, write_files
from orthotrain.huggingface.llama import (
    architectures,
    rope_settings,
    to_transformers,
    weight_layout,
    with_defaults,
)
from orthotrain.huggingface.source import special_ids
from orthotrain.tensor_files import save_tensors
from orthotrain.tokenizer import Tokenizer, load_tokenizer

log = logging.getLogger(__name__)


def export_model(
    model: ModelConfig,
    weights: Mapping[str, Tensor],
    tokenizer: Tokenizer,
    out: Path,
    *,
    source: Files | None = None,
    dtype: str = "fp32",
) -> None:
    """Write the weights of a `Decoder`, with the files of the `source` that it started from.

    `dtype` is fp32, bf16, fp16 or source. `out` must be new or empty. It gets the whole model or,
    after a fault, nothing.
    """
    source = source or {}
    if "config.json" in source:
        config = _source_config(json.loads(source["config.json"]), model)
    else:
        config = to_transformers(model) | special_ids(tokenizer)
    dtype_name = _source_dtype(config) if dtype == "source" else PRECISIONS[dtype]
    config |= {"dtype": dtype_name, "torch_dtype": dtype_name}  # for Transformers 5 and 4
    tensors = _transformers_weights(model, weights, getattr(torch, dtype_name))

    # An empty `out` may be a mount point or the working folder, so it is filled and not replaced.
    existed = out.is_dir()
    partial = (out if existed else out.parent) / f".export-{uuid.uuid4().hex[:8]}"
    try:
        if out.is_file() or (existed and any(out.iterdir())):
            raise UsageError(f"{out} already exists. Export to a new folder, or remove it first.")
        write_files(partial, source | {"config.json": json_bytes(config)})
        _write_tokenizer(tokenizer, partial, config["model_type"])
        save_tensors(tensors, partial / "model.safetensors", metadata={"format": "pt"})
        if existed:
            for file in list(partial.iterdir()):
                file.rename(out / file.name)
        else:
            partial.rename(out)
    except (OSError, SafetensorError) as error:
        raise UsageError(f"{out} can't be written: {error}.") from error
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _source_config(config: dict[str, Any], model: ModelConfig) -> dict[str, Any]:
    """The source's config.json, with the fields updated that the run has changed."""
    if model.sequence_length > with_defaults(config)["max_position_embeddings"]:
        config["max_position_embeddings"] = model.sequence_length
        if model.rope_scaling:  # its original context defaults to that field, so spell it out
            config |= rope_settings(model)
    if model.tie_embeddings != bool(config.get("tie_word_embeddings")):
        config["tie_word_embeddings"] = model.tie_embeddings
    # The source may have been saved without its head, as a `LlamaModel`.
    return config | {"architectures": architectures(config["model_type"])}


def _source_dtype(config: dict[str, Any]) -> str:
    name = config.get("dtype") or config.get("torch_dtype")
    if name not in PRECISIONS.values():
        raise UsageError(
            "--dtype source needs a run that started from a Hugging Face model, whose config.json "
            "names float32, bfloat16 or float16.\nUse --dtype fp32, bf16 or fp16."
        )
    return str(name)


def _transformers_weights(
    model: ModelConfig, weights: Mapping[str, Tensor], dtype: torch.dtype
) -> dict[str, Tensor]:
    tensors = {}
    for ours, parts in weight_layout(model).items():
        rows = [shape[0] for shape in parts.values()]
        shape = (sum(rows), *next(iter(parts.values()))[1:])
        if ours not in weights or weights[ours].shape != shape:
            raise UsageError(
                f"model._target_={model._target_} can't be exported: it has no weight {ours} of "
                f"shape {shape}, and only orthotrain.Decoder has a match in Transformers.\n"
                "The weights are in the run's checkpoint, as safetensors."
            )
        for name, piece in zip(parts, weights[ours].split(rows), strict=True):
            tensors[name] = piece.to(dtype, copy=True)
            if tensors[name].isinf().any():
                raise UsageError(f"{name} is too large for {dtype}. Use --dtype bf16 or fp32.")
    return tensors


def _write_tokenizer(tokenizer: Tokenizer, folder: Path, family: str) -> None:
    """Write the tokenizer's original files, or a plain tokenizer.json if those load differently.

    They can, since Transformers also picks a tokenizer's class from the config.json in `folder`.
    """
    if files := tokenizer.source_files():
        write_files(folder, files)
        again = load_tokenizer(folder)
        if (again.definition(), again.settings()) == (tokenizer.definition(), tokenizer.settings()):
            return
        log.warning(
            "With this type of model, Transformers would load the tokenizer's original files as a "
            "different tokenizer. The export has the run's tokenizer in a plain tokenizer.json."
        )
        for name in files:
            (folder / name).unlink()
    tokenizer.save(folder)
    if family == "qwen2":
        log.warning(
            "For a Qwen2 model, AutoTokenizer splits text as Qwen does, whatever the files say. "
            "Load this export's tokenizer with transformers.PreTrainedTokenizerFast instead."
        )
