"""A small stand-in for a model that is too large to copy, which takes the same samples."""

import copy
import re
from collections.abc import Hashable, Iterable
from contextlib import suppress
from typing import Any

import torch
import transformers
from torch import nn
from torch.utils._pytree import tree_map

from orthotrain import UsageError
from orthotrain_transformers import building, depth, widths
from orthotrain_transformers.library import error_summary, text_part
from orthotrain_transformers.trainers.batches import Batch, is_table
from orthotrain_transformers.trainers.models import tensors_of
from orthotrain_transformers.trainers.verdicts import QUANTISED

MOST_COPIED = 200_000_000  # parameters
# The fields that the user's batches must fit, which keep their values.
_FITS_THE_BATCHES = re.compile(
    r".*vocab(_size)?.*|max_\w+_positions|image_size|patch_size|num_mel_bins|num_channels"
    f"|{widths.TOKEN_ID.pattern}|{widths.POSITION_COUNT.pattern}"
)


def why_not_copied(model: nn.Module) -> str | None:
    """Why the gate needs a shrunken model in this one's place, or None if it doesn't."""
    if not _can_shrink(model):
        return None
    count = sum(x.numel() for x in model.parameters())
    too_large = f"the model has {count:,} parameters" if count > building.MAX_PARAMETERS else None
    return _why_not_plain(model) or too_large


def may_stand_for_itself(model: nn.Module) -> bool:
    """Whether to gate a large model as it is, slowly, if a shrunken one doesn't work."""
    return not _why_not_plain(model) and sum(x.numel() for x in model.parameters()) <= MOST_COPIED


def _why_not_plain(model: nn.Module) -> str | None:
    if getattr(model, "hf_quantizer", None):
        return QUANTISED
    weights = list(model.parameters())
    is_sharded = any(hasattr(x, "ds_id") or hasattr(x, "device_mesh") for x in weights)
    if is_sharded or any(x.is_meta for x in weights) or len({x.device for x in weights}) > 1:
        return "the model is spread over several devices"
    return None


def can_renumber(model: Any) -> bool:
    """Whether its logits span a vocabulary, and only its one config names any tokens."""
    adapters = getattr(model, "peft_config", {}).values()
    names_tokens = any(getattr(x, "trainable_token_indices", None) for x in adapters)
    return not (model.get_output_embeddings() is None or model.config.sub_configs or names_tokens)


def renumbering(config: Any, batches: Iterable[Batch]) -> dict[int, int]:
    """New ids for a vocabulary of just the tokens in use."""
    used = {*range(widths.VOCABULARY)}
    for name, value in config.to_dict().items():
        if widths.TOKEN_ID.fullmatch(name) and value is not None:
            used.update(value if isinstance(value, list) else [value])
    for batch in batches:
        used.update(*(batch[key].flatten().tolist() for key in _token_keys(batch)))
    return {old: new for new, old in enumerate(sorted(x for x in used if x >= 0))}


def renumbered(batch: Batch, ids: dict[int, int]) -> Batch:
    new = copy.copy(batch)
    new.update(
        {k: batch[k].cpu().clone().apply_(lambda x: ids.get(x, x)) for k in _token_keys(batch)}
    )
    return new


def shrunken(model: Any, ids: dict[int, int] | None = None) -> Any:
    """The same class, with the same adapters, frozen parts, dtypes, attention and checkpoints.

    It has the whole vocabulary, or else the new ids of a `renumbering`.
    """
    if not _can_shrink(model):
        raise UsageError(
            f"{type(model).__name__} can't be shrunk: it isn't a model of Transformers or PEFT."
        )
    base = _base(model)
    try:
        small = _small_base(base, ids)
        for name, config in getattr(model, "peft_config", {}).items():
            config = copy.deepcopy(config)
            if not isinstance(config.__dict__.get("init_lora_weights", True), bool):
                config.init_lora_weights = True  # the other ways need data, or a GPU
            if model is not base and small is _base(small):
                small = type(model)(small, config, name)
            elif model is not base:
                small.add_adapter(name, config)
            else:
                small.add_adapter(config, name)
    except Exception as error:  # a model may raise anything on sizes that it dislikes
        name = type(base).__name__
        raise UsageError(f"A small {name} can't be built: {error_summary(error)}") from error

    tensors = {_any_layer(name): x for name, x in tensors_of(model).items()}
    for name, tensor in tensors_of(small).items():
        if (old := tensors.get(_any_layer(name))) is not None and old.is_floating_point():
            tensor.data = tensor.data.to(old.dtype if old.itemsize > 1 else tensor.dtype)
    trained = {_any_layer(name) for name, x in model.named_parameters() if x.requires_grad}
    for name, weight in small.named_parameters():
        weight.requires_grad_(_any_layer(name) in trained)
    modules = dict(model.named_modules())
    for name, module in small.named_modules():
        if getattr(modules.get(name), "gradient_checkpointing", False):
            module.gradient_checkpointing = True
    if getattr(base, "_require_grads_hooks", None):
        small.enable_input_require_grads()
    return small.train(model.training)


def _small_base(model: Any, ids: dict[int, int] | None) -> Any:
    """It has the narrowest heads that run, since partial RoPE may need wider ones."""
    for head_size in building.HEAD_SIZES[:-1]:
        with suppress(Exception):
            small = _shallowest(model, ids, head_size)
            if small.main_input_name == "input_ids" and not small.config.is_encoder_decoder:
                copy.deepcopy(small)(input_ids=torch.full((1, 9), 3))
            return small
    return _shallowest(model, ids, building.HEAD_SIZES[-1])


def _shallowest(model: Any, ids: dict[int, int] | None, head_size: int) -> Any:
    config = model.config
    text = None if text_part(config) is config else "text_config"
    fields = _with_kept(widths.narrowed(config, head_size), config.to_dict())
    fields = depth.with_shallow_parts(fields, text)
    if ids:
        special = {k: x for k, x in fields.items() if widths.TOKEN_ID.fullmatch(k)}
        fields |= tree_map(lambda x: ids.get(x, x), special) | {"vocab_size": len(ids)}

    def build(layers: widths.Fields) -> Any:
        small = type(config)(**copy.deepcopy(fields | {text: layers} if text else layers))
        attention = config._attn_implementation
        return type(model)._from_config(small, attn_implementation=attention).float()

    def kinds_in(layers: widths.Fields) -> list[Hashable]:
        with torch.device("meta"):
            built = build(layers)
        found = depth.layers_of(built.get_decoder() if text else built, layers)
        return depth.layer_kinds(found, layers, depth.lists_of_kinds(layers, len(found)))

    deep = fields[text] if text else fields
    kinds = kinds_in(deep)
    for layers in depth.shallower(deep, kinds):
        with suppress(Exception):  # try a deeper one, up to the config's own depth
            if set(kinds_in(layers)) == set(kinds):
                return build(layers)
    return build(deep)


def _with_kept(small: widths.Fields, full: widths.Fields) -> widths.Fields:
    parts = {
        name: _with_kept(part, full[name])
        for name, part in small.items()
        if isinstance(part, dict) and isinstance(full.get(name), dict)
    }
    return small | parts | {k: x for k, x in full.items() if _FITS_THE_BATCHES.fullmatch(str(k))}


def _base(model: Any) -> Any:
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def _can_shrink(model: nn.Module) -> bool:
    return isinstance(_base(model), transformers.PreTrainedModel)


def _token_keys(batch: Batch) -> list[str]:
    return [key for key in batch if key.endswith(("input_ids", "labels")) and is_table(batch[key])]


def _any_layer(name: str) -> str:
    return re.sub(r"\.\d+\.", ".", name)
