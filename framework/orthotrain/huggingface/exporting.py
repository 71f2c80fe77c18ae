"""Writes a model as a folder that `AutoModelForCausalLM` and `AutoTokenizer` load."""

import shutil
import uuid
from collections.abc import Mapping
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from orthotrain.config import ModelConfig
from orthotrain.errors import UsageError
from orthotrain.hub import write_json
from orthotrain.huggingface.llama import to_transformers, weight_layout
from orthotrain.tokenizer import Tokenizer


def export_model(
    model: ModelConfig, weights: Mapping[str, Tensor], tokenizer: Tokenizer, out: Path
) -> None:
    """`out` must be new or empty. It gets the whole model or, after a fault, nothing."""
    if model._target_ not in ("orthotrain.Decoder", "orthotrain.model.Decoder"):
        raise UsageError(
            f"model._target_={model._target_} can't be exported: Transformers has a twin only "
            "for orthotrain.Decoder. The weights are in the run's checkpoint, as safetensors."
        )
    tensors: dict[str, Tensor] = {}
    for ours, parts in weight_layout(model).items():
        pieces = weights[ours].float().split([shape[0] for shape in parts.values()])
        tensors |= {name: piece.clone() for name, piece in zip(parts, pieces, strict=True)}
    # Left out, these would default to ids 1 and 2, which are ordinary tokens in most vocabularies.
    special = {"bos_token_id": next(iter(tokenizer.start), None), "eos_token_id": tokenizer.end}
    config = to_transformers(model) | special | {"dtype": "float32", "torch_dtype": "float32"}

    # An empty `out` may be a mount point or the working folder, so it is filled and not replaced.
    existed = out.is_dir()
    partial = (out if existed else out.parent) / f".export-{uuid.uuid4().hex[:8]}"
    try:
        if out.is_file() or (existed and any(out.iterdir())):
            raise UsageError(f"{out} already exists. Export to a new folder, or remove it first.")
        tokenizer.save(partial)
        write_json(partial / "config.json", config)
        save_file(tensors, partial / "model.safetensors", metadata={"format": "pt"})
        shutil.copymode(partial / "config.json", partial / "model.safetensors")  # it starts private
        if existed:
            for file in list(partial.iterdir()):
                file.rename(out / file.name)
        else:
            partial.rename(out)
    except (OSError, SafetensorError) as error:
        raise UsageError(f"{out} can't be written: {error}.") from error
    finally:
        shutil.rmtree(partial, ignore_errors=True)
