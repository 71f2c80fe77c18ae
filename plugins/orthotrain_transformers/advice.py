"""Explains a culprit's known cause, and writes a safe combination as Transformers' settings."""

from collections.abc import Mapping, Sequence
from typing import Any

import transformers
from torch import nn

from orthotrain_transformers.heads import classes_of, labels_of
from orthotrain_transformers.library import IGNORED, forward_takes, pretrained, text_part
from orthotrain_transformers.samples import MASK, POSITIONS, first_position, unpadded

COLLATORS = {
    "right_padded": "Pad on the right.",
    "left_padded": "Pad on the left, with position_ids that skip the padding.",
    "packed": "Pack with DataCollatorWithFlattening().",
}
_MULTIPLIED = (
    "If the model's forward takes **kwargs, the Trainer expects the model to divide by "
    "num_items_in_batch. If this head doesn't, its gradients are multiplied by the number of "
    "accumulation steps."
)
_MEAN_OF_MEANS = (
    "The model sets accepts_loss_kwargs=False, so the Trainer averages each micro-batch's mean, "
    "and a label counts for more in a micro-batch that has few."
)
_READS_THE_FIRST_TOKEN = (
    "An encoder's classifier usually reads each row's first token, which is padding if the row is "
    "padded on the left. Pad on the right."
)
_SPANS_READ_PADDING = (
    "The softmax over where an answer starts and ends includes the padding, so the loss depends on "
    "how far a row is padded."
)


def advise(model: Any, safe: Mapping[str, Any], culprits: Sequence[Mapping[str, Any]]) -> str:
    """The combination `safe` as Transformers' settings. It names only what was tried."""
    config = text_part(pretrained(model).config)
    if {"use_cache": True} in culprits and getattr(config, "num_kv_shared_layers", None):
        return (
            "No combination is advised, since the reference runs without a cache and may be the "
            "wrong one. Upgrade Transformers, and gate again."
        )
    cache, failed = bool(safe.get("use_cache")), {name for one in culprits for name in one}
    inner, after_loading, loading = pretrained(model), [], dict[str, Any]()
    if "attention" in {*safe, *failed}:
        loading["attn_implementation"] = safe.get("attention", "eager")
    if "use_cache" in {*safe, *failed} or safe.get("batching") == "packed":
        if text_part(inner.config) is not inner.config:
            after_loading = [f"model.config.text_config.use_cache = {cache}"]
        elif hasattr(inner.config, "use_cache"):
            loading["use_cache"] = cache
    training: dict[str, Any] = {}
    if "checkpoint" in safe:
        newer = hasattr(transformers.TrainingArguments, "activation_checkpointing")
        name = "activation_checkpointing" if newer else "gradient_checkpointing"
        training[name] = True
        training[f"{name}_kwargs"] = {"use_reentrant": safe["checkpoint"] == "reentrant"}
    if "accumulation" in {*safe, *failed}:
        training["gradient_accumulation_steps"] = ... if safe.get("accumulation") else 1
    if "autocast" in safe:
        training[safe["autocast"]] = True
    for switch, argument in (("compile", "torch_compile"), ("liger", "use_liger_kernel")):
        if safe.get(switch):
            training[argument] = True
    if cache and hasattr(transformers.TrainingArguments, "use_cache"):
        training["use_cache"] = True  # or the Trainer would turn it off
    call = f"model = {type(inner).__name__}.from_pretrained(..., {_keywords(loading)})"
    lines = [
        *[call] * bool(loading),
        *after_loading,
        *[f"TrainingArguments({_keywords(training)})"] * bool(training),
        *([COLLATORS[safe["batching"]]] if "batching" in safe else []),
    ]
    if safe.get("batching") in ("packed", "left_padded") and (first := first_position(model)):
        lines.append(f"Start each sample's position_ids at {first}, and not at 0 as collators do.")
    return "\n  ".join(["The largest combination that passed:", *lines]) if lines else ""


def _keywords(values: Mapping[str, Any]) -> str:
    words = (f"{name}={'<any>' if value is ... else repr(value)}" for name, value in values.items())
    return ", ".join(words).replace("'", '"')


def explain(model: Any, batch: Any, culprit: Mapping[str, Any]) -> str | None:
    """The usual cause of this culprit in a model like this one, if there is one."""
    config, layout = text_part(pretrained(model).config), culprit.get("batching")
    names = set(culprit)
    if names <= {"batch", "batching", "accumulation"} and getattr(
        config, "output_router_logits", False
    ):
        return (
            "The router's auxiliary loss is a product of means over the whole batch, so it changes "
            "with how samples are grouped. That is by design, and not a bug."
        )
    if names == {"batch"}:
        return _why_the_batch_fails(model, batch)
    is_packed = layout == "packed" or (layout is None and _is_packed(batch))
    if names - {"batching"} == {"use_cache"} and is_packed:
        return (
            "With a cache, Transformers doesn't look for restarts in position_ids, so each packed "
            "sample attends to the ones before it. Pack only with use_cache=False."
        )
    if names == {"batching"} and layout == "packed":
        return _why_packing_fails(model)
    if names == {"batching"} and layout == "left_padded" and _is_an_encoders_classifier(model):
        return _READS_THE_FIRST_TOKEN
    if (
        names == {"batching"}
        and layout == "left_padded"
        and not forward_takes(model, "position_ids")
    ):
        return (
            "The model takes no position_ids, so padding on the left moves each token, or runs "
            "through the model's recurrent state."
        )
    if names == {"batching"} and labels_of(model) == "span":
        return _SPANS_READ_PADDING
    if names == {"accumulation"}:
        return _why_accumulation_fails(model)
    if names == {"checkpoint"} and culprit["checkpoint"] == "reentrant":
        return _why_reentrant_checkpoints_fail(model, config)
    if names == {"use_cache"} and getattr(config, "num_kv_shared_layers", None):
        return (
            "Layers may share keys and values only through the cache. If so, the run without a "
            "cache is the wrong one, and so is checkpointing, which turns the cache off."
        )
    if names == {"attention"} and getattr(config, "attn_logit_softcapping", None):
        return f"The config caps attention's scores, and {culprit['attention']} may drop the cap."
    return None


def _is_an_encoders_classifier(model: Any) -> bool:
    config = pretrained(model).config
    is_encoder = config.model_type in classes_of("masked") and not config.is_encoder_decoder
    return is_encoder and labels_of(model) == "class"


def _is_packed(batch: Any) -> bool:
    positions = batch.get(POSITIONS) if isinstance(batch, Mapping) else None
    return positions is not None and bool((positions.diff() < 0).any())


def _why_the_batch_fails(model: Any, batch: Any) -> str | None:
    """Each of the usual mistakes of a collator that the batch shows."""
    if not isinstance(batch, Mapping):
        return None
    given: Any = batch
    ids, labels, mask = (given.get(name) for name in ("input_ids", "labels", MASK))
    kind = labels_of(model)
    found = []
    is_written = kind in ("target", "transcript") and labels is not None
    if is_written and (labels[~unpadded(model, batch, "labels")] != IGNORED).any():
        found.append(f"The labels end in padding. Set it to {IGNORED}.")
    if ids is None or ids.ndim != 2 or (mask is not None and mask.shape != ids.shape):
        return " ".join(found) or None
    has_mask = mask is not None and not mask.all()
    real = mask != 0 if has_mask else unpadded(model, batch, "input_ids")
    per_token = kind not in ("target", "class") and getattr(labels, "shape", None) == ids.shape
    if per_token and (labels[~real] != IGNORED).any():
        found.append(f"The padding has labels. Set them to {IGNORED}.")
    if not (has_mask or real.all() or (kind == "next" and real[:, 0].all())):
        found.append("The batch is padded, and no attention_mask hides the padding.")
    if not real[:, 0].all() and _is_an_encoders_classifier(model):
        found.append(_READS_THE_FIRST_TOKEN)
    elif (
        not real[:, 0].all()
        and POSITIONS not in batch
        and getattr(pretrained(model).config, "rope_parameters", None) is None
    ):
        found.append("Padding on the left moves each token, and the batch has no position_ids.")
    starts = real[:, 1:] & ~real[:, :-1]
    if _is_packed(batch):
        starts |= real[:, 1:] & (batch[POSITIONS].diff() < 0)
        if mask is not None:
            found.append("With an attention_mask, a packed row's samples run together. Drop it.")
    if kind == "next" and per_token and (labels[:, 1:][starts] != IGNORED).any():
        found.append(
            "A sample's first token has a label, so it is predicted from padding or from the "
            f"sample before it. Set it to {IGNORED}."
        )
    if not found and _is_packed(batch):
        return _why_packing_fails(model)
    return " ".join(found) or (_SPANS_READ_PADDING if kind == "span" else None)


def _why_packing_fails(model: Any) -> str:
    if not forward_takes(model, "position_ids"):
        return "The model ignores position_ids, so it reads a packed row as one sample."
    kinds = getattr(text_part(pretrained(model).config), "layer_types", None) or []
    convolves = any(isinstance(module, nn.Conv1d) for module in model.modules())
    if convolves or "linear_attention" in kinds:
        return (
            "Convolutions and recurrent layers don't read position_ids, so they carry state from "
            "one packed sample into the next."
        )
    if any("index" in kind or "compress" in kind for kind in kinds):
        return (
            "The mask for sparse attention is made without position_ids, so samples run together."
        )
    return "Most often the model makes no mask from position_ids, so samples run together."


def _why_accumulation_fails(model: Any) -> str | None:
    if labels_of(model) == "pairs":
        return "The loss compares the samples of one pass, so a micro-batch has fewer to compare."
    causes = [_MULTIPLIED]
    if getattr(pretrained(model), "accepts_loss_kwargs", True) is False:
        causes = [_MEAN_OF_MEANS]
    if any(isinstance(x, nn.modules.batchnorm._BatchNorm) for x in model.modules()):
        causes.append("BatchNorm also normalises each sample by its own micro-batch's statistics.")
    return " ".join(causes)


def _why_reentrant_checkpoints_fail(model: Any, config: Any) -> str | None:
    if getattr(config, "num_kv_shared_layers", None) or getattr(config, "kv_source_layers", None):
        return (
            "Later layers reuse an earlier layer's keys and values. A reentrant checkpoint makes "
            "those without a graph, so no gradient flows back through them."
        )
    if not all(x.requires_grad for x in model.parameters()):
        return (
            "Behind frozen weights, a reentrant checkpoint's inputs need no gradient, so it gives "
            "none to the weights inside it. Pass use_reentrant=False."
        )
    return None
