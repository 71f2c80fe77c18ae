"""Explains a culprit's known cause, and writes a safe combination as Transformers' settings."""

from collections.abc import Mapping, Sequence
from typing import Any

import transformers
from torch import nn

from orthotrain_transformers.library import forward_takes, pretrained, task_of, text_part
from orthotrain_transformers.samples import first_position

COLLATORS = {
    "right_padded": "Pad on the right.",
    "left_padded": "Pad on the left, with position_ids that skip the padding.",
    "packed": "Pack with DataCollatorWithFlattening().",
    None: "Neither pad nor pack.",
}


def advise(model: Any, safe: Mapping[str, Any], culprits: Sequence[Mapping[str, Any]]) -> str:
    """The combination `safe` as Transformers' settings, including defaults to turn off."""
    config = text_part(pretrained(model).config)
    if {"use_cache": True} in culprits and getattr(config, "num_kv_shared_layers", None):
        return (
            "No combination is advised, since the reference runs without a cache and may be the "
            "wrong one. Upgrade Transformers, and gate again."
        )
    cache = bool(safe.get("use_cache"))
    loading = {"attn_implementation": safe.get("attention", "eager")}
    inner, after_loading = pretrained(model), []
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
    if "batching" not in safe:
        training["per_device_train_batch_size"] = 1
    training["gradient_accumulation_steps"] = ... if safe.get("accumulation") else 1
    if "autocast" in safe:
        training[safe["autocast"]] = True
    for switch, argument in (("compile", "torch_compile"), ("liger", "use_liger_kernel")):
        if safe.get(switch):
            training[argument] = True
    if cache and hasattr(transformers.TrainingArguments, "use_cache"):
        training["use_cache"] = True  # or the Trainer would turn it off
    lines = [
        "The largest combination that passed:",
        f"model = {type(inner).__name__}.from_pretrained(..., {_keywords(loading)})",
        *after_loading,
        f"TrainingArguments({_keywords(training)})",
        COLLATORS[safe.get("batching")],
    ]
    if safe.get("batching") in ("packed", "left_padded") and (first := first_position(model)):
        lines.append(f"Start each sample's position_ids at {first}, and not at 0 as collators do.")
    return "\n  ".join(lines)


def _keywords(values: Mapping[str, Any]) -> str:
    words = (f"{name}={'<any>' if value is ... else repr(value)}" for name, value in values.items())
    return ", ".join(words).replace("'", '"')


def explain(model: Any, culprit: Mapping[str, Any]) -> str | None:
    """The usual cause of this culprit in a model like this one, if there is one."""
    config, layout = text_part(pretrained(model).config), culprit.get("batching")
    names = set(culprit)
    if names <= {"batching", "accumulation"} and getattr(config, "output_router_logits", False):
        return (
            "The router's auxiliary loss is a product of means over the whole batch, so it changes "
            "with how samples are grouped. That is by design, and not a bug."
        )
    if names == {"batching", "use_cache"} and layout == "packed":
        return (
            "With a cache, Transformers doesn't look for restarts in position_ids, so each packed "
            "sample attends to the ones before it. Pack only with use_cache=False."
        )
    if names == {"batching"} and layout == "packed":
        return _why_packing_fails(model)
    if (
        names == {"batching"}
        and layout == "left_padded"
        and not forward_takes(model, "position_ids")
    ):
        return (
            "The model takes no position_ids, so padding on the left moves each token, or runs "
            "through the model's recurrent state."
        )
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


def _why_packing_fails(model: Any) -> str | None:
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
    return None


def _why_accumulation_fails(model: Any) -> str | None:
    if getattr(pretrained(model), "accepts_loss_kwargs", True) is False:
        return (
            "The model sets accepts_loss_kwargs=False, so the Trainer averages each micro-batch's "
            "mean, and a label counts for more in a micro-batch that has few."
        )
    if task_of(model) != "causal":
        return (
            "If the model's forward takes **kwargs, the Trainer expects the model to divide by "
            "num_items_in_batch. If this head doesn't, its gradients are multiplied by the number "
            "of accumulation steps."
        )
    return None


def _why_reentrant_checkpoints_fail(model: Any, config: Any) -> str | None:
    if getattr(config, "num_kv_shared_layers", None) or getattr(config, "kv_source_layers", None):
        return (
            "Later layers reuse an earlier layer's keys and values. A reentrant checkpoint makes "
            "those without a graph, so no gradient flows back through them."
        )
    if not any(p.requires_grad for p in model.get_input_embeddings().parameters()):
        return (
            "The embeddings are frozen, and a reentrant checkpoint whose inputs need no gradient "
            "gives none to the weights inside it. Call model.enable_input_require_grads()."
        )
    return None
