"""A causal model that `Decoder` can't be, which runs as Transformers' own module."""

import copy
import json
import logging
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
import transformers
from safetensors.torch import load_file
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter

from orthotrain import LazyTensors, ModelConfig, Ops, UsageError, precision_name
from orthotrain_transformers import loading, patching
from orthotrain_transformers.heads import classes_of
from orthotrain_transformers.huggingface import CAUSAL_LM
from orthotrain_transformers.huggingface.runner import Runner
from orthotrain_transformers.huggingface.trials import ways_that_fail
from orthotrain_transformers.library import POSITION_COUNT, error_summary, quiet, text_part
from orthotrain_transformers.verdicts import remembered

log = logging.getLogger("orthotrain.transformers")

# These would fetch code, or make a loss that changes with the split of the batch.
_IGNORED = "auto_map", "_implementation", "_implementation_internal", "output_router_logits"
_UNSTATED_CONTEXT = 2048
_KEPT = "dropout", "attention_dropout", "sequence_length"


class CausalLM(Runner):
    """The model whose config.json is `options["config"]`, run in each way that passes the gates."""

    def __init__(self, config: ModelConfig, ops: Ops) -> None:
        theirs, kind = parsed(config.options["config"])
        for name, value in vars(config).items():
            if name in ("dropout", "attention_dropout", "z_loss") and value:
                raise UsageError(
                    f"model.{name}={value} needs orthotrain's decoder, and this model runs as "
                    f"Transformers' own {kind.__name__}.\nLeave the setting out."
                )
        if "fp8" in ops.names.values():
            raise UsageError(
                "FP8 needs orthotrain's decoder, and this model runs as Transformers' own "
                f"{kind.__name__}.\nUse trainer.precision=auto, and name no op's fp8."
            )
        if config.sequence_length > (context := _context(theirs) or config.sequence_length):
            raise UsageError(
                f"model.sequence_length={config.sequence_length} is more than this model's "
                f"context, which is {context}."
            )
        facts = config.options["config"], ops.dtype, ops.names["recompute"]
        code = [x.__module__ for x in (kind, Runner, ways_that_fail)]
        failed = remembered(facts, code, ops.device, partial(ways_that_fail, theirs, kind, ops))
        if _turns_by_longest(theirs, config.sequence_length):
            shared = "its LongRoPE turns every document by the longest one's frequencies"
            failed |= dict.fromkeys(("padding", "packing"), shared)
        if why := failed.get("model"):
            raise UsageError(f"{kind.__name__} can't be trained here: {why}.")
        if why := failed.get("autocast"):
            raise UsageError(
                f"{kind.__name__} fails its gate in {precision_name(ops.dtype)}: {why}.\n"
                "Set trainer.precision=fp32."
            )
        with quiet():
            attention = "eager" if "sdpa" in failed else "sdpa"
            # In the config's own dtype it would round buffers, such as Gemma's embedding scale.
            built = {"attn_implementation": attention, "dtype": torch.float32}
            model = kind._from_config(theirs, **built).float()
        super().__init__(model, ops, training="training" not in failed)
        for way in self.WAYS:
            if way not in failed:
                getattr(self, f"use_{way}")()
        self.config, self.context = config, _context(theirs)
        self.left_out, self.patches = failed, patching.patch(self.model, ops)
        patched = ", ".join(self.patches.patched) or "nothing"
        log.info("Running Transformers' own %s, with our kernels for %s.", kind.__name__, patched)
        if ops.documents and not self.packs:
            way = "are padded" if self.pads else "run one at a time"
            log.info("Documents %s, since packing them fails: %s.", way, failed["packing"])


def parsed(config_json: str, source: str = "This model") -> tuple[Any, Any]:
    """The config, and the class with its head for the next token. It keeps any vision tower."""
    try:
        config, kind = _parsed_once(config_json)
    except UsageError as error:
        raise UsageError(f"{source} can't be used. {error}") from error
    return copy.deepcopy(config), kind  # a model changes the config that it is built from


@lru_cache(maxsize=4)
def _parsed_once(config_json: str) -> tuple[Any, Any]:
    stated = json.loads(config_json, object_hook=_without_ignored)
    with TemporaryDirectory() as folder:  # Transformers spells some numbers its own way in a file
        (path := Path(folder, "config.json")).write_text(json.dumps(stated))
        config = loading.read_config(path, "This model")
    names = [classes_of(head).get(config.model_type) for head in ("causal", "image_text")]
    if not names[0] or config.is_encoder_decoder:
        raise UsageError(f"It is a {config.model_type}, which is no causal language model.")
    if stated.get("quantization_config"):
        raise UsageError("It has a quantization_config. Start from its unquantised weights.")
    kind = getattr(transformers, names[names[1] in (config.architectures or ())] or "")
    return text_part(config) if kind.config_class is type(text_part(config)) else config, kind


def _without_ignored(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if not name.endswith(_IGNORED)}


def described(config_json: str, base: ModelConfig, source: str) -> tuple[ModelConfig, int]:
    """`base` for this model, and its context. The sizes serve only to count FLOPs and pick ops."""
    text = parsed(config_json, source)[0].get_text_config()

    def size(name: str, default: int) -> int:
        with suppress(AttributeError, RuntimeError):  # the latter if it differs by the layer
            if type(value := getattr(text, name)) is int and value > 0:
                return value
        return default

    width, heads = size("hidden_size", base.width), size("num_attention_heads", 1)
    model = replace(
        ModelConfig(**{name: getattr(base, name) for name in _KEPT}),
        _target_=CAUSAL_LM,
        options={"config": config_json},
        vocab_size=text.vocab_size,
        layers=size("num_hidden_layers", 1),
        width=width,
        heads=heads,
        kv_heads=None,
        head_dim=-(-size("head_dim", width // heads) // 2) * 2,
        tie_embeddings=bool(getattr(text, "tie_word_embeddings", False)),
        logit_cap=getattr(text, "final_logit_softcapping", None),
    )
    return model, _context(text) or _UNSTATED_CONTEXT


def _context(config: Any) -> int | None:
    stated = vars(config.get_text_config()).items()
    sizes = [x for name, x in stated if POSITION_COUNT.fullmatch(name) and type(x) is int and x > 0]
    return max(sizes, default=None)


def _turns_by_longest(config: Any, length: int) -> bool:
    """LongRoPE changes past the first context, which is too long for the gates to reach."""
    rope = getattr(config.get_text_config(), "rope_parameters", None) or {}
    kinds = [rope, *(x for x in rope.values() if isinstance(x, dict))]  # one for each kind of layer
    return any(
        x.get("rope_type") == "longrope" and length > x.get("original_max_position_embeddings", 0)
        for x in kinds
    )


def stored_names(config_json: str, stored: LazyTensors, source: str) -> dict[str, str]:
    """For each of `CausalLM`'s weights, its name in the files. Empty unless each is there as is."""
    config, kind = parsed(config_json, source)
    with quiet(), torch.device("meta"):
        model = kind._from_config(config)
    if any(isinstance(x, WeightConverter) for x in get_model_conversion_mapping(model)):
        return {}
    own, found = model.state_dict(keep_vars=True), dict[Tensor, str]()
    for name in stored:
        weight = own.get(name, own.get(f"{model.base_model_prefix}.{name}"))
        if weight is None or weight in found or weight.shape != stored.described(name)[0]:
            return {}
        found[weight] = name
    is_whole = all(weight in found for weight in own.values())  # one name serves tied weights
    return {f"model.{name}": found[weight] for name, weight in own.items()} if is_whole else {}


def has_own_head(config_json: str, stored: LazyTensors, folder: Path, source: str) -> bool:
    """Whether the config ties the head to the embedding, and yet the files' two copies differ."""
    config, kind = parsed(config_json, source)
    with quiet(), torch.device("meta"):
        model = kind._from_config(config)
    if not _is_tied(model):
        return False
    shape = model.get_output_embeddings().weight.shape
    may_have_two = sum(stored.described(name)[0] == shape for name in stored) > 1
    return may_have_two and not _is_tied(_loaded(config_json, stored, folder, source))


def _is_tied(model: Any) -> bool:
    head = getattr(model.get_output_embeddings(), "weight", None)
    return sum(x is head for _, x in model.named_parameters(remove_duplicate=False)) > 1


def read_weights(
    config_json: str, stored: LazyTensors, folder: Path, source: str
) -> dict[str, Tensor]:
    """A state dict for `CausalLM`. Transformers renames and fuses what the files hold."""
    weights = _loaded(config_json, stored, folder, source).state_dict()
    return {f"model.{name}": weight for name, weight in weights.items()}


def _loaded(config_json: str, stored: LazyTensors, folder: Path, source: str) -> Any:
    """In the dtype of its largest weight, since the one that config.json names may round it."""
    config, kind = parsed(config_json, source)
    sizes = {
        x.numel(): dtype for x, dtype in map(stored.described, stored) if dtype.is_floating_point
    }
    dtype = sizes[max(sizes)] if sizes else "auto"
    try:
        with quiet():
            model, report = kind.from_pretrained(
                folder, config=config, dtype=dtype, use_safetensors=True, output_loading_info=True
            )
    except Exception as error:  # such as a weight of another shape
        raise UsageError(f"{source} can't be loaded. {error_summary(error)}") from error
    if missing := sorted(report["missing_keys"]):
        raise UsageError(f"{source} lacks the weight {missing[0]}.")
    if extra := sorted(report["unexpected_keys"]):
        raise UsageError(
            f"{source} has {len(extra)} weights that its config.json doesn't account for, such as "
            f"{extra[0]}."
        )
    return model


def as_saved(config_json: str, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The reverse of `read_weights`: the tensors that `save_pretrained` writes."""
    config, kind = parsed(config_json)
    with quiet(), TemporaryDirectory() as folder:
        with torch.device("meta"):
            model = kind._from_config(config)
        model.load_state_dict(
            {k.removeprefix("model."): x for k, x in weights.items()}, assign=True
        )
        model.tie_weights()
        model.save_pretrained(folder, max_shard_size=2**62)
        return load_file(Path(folder, "model.safetensors"))
