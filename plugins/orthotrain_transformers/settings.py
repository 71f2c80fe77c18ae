"""Changes a model's attention, cache and checkpointing, each as a user of Transformers would."""

import copy
from typing import Any

import torch

from orthotrain import Declined
from orthotrain_transformers.library import configs, pretrained, quiet, tensors_of, text_part


def with_attention(model: Any, name: str) -> Any:
    """`model`, or its replacement, as `from_pretrained(attn_implementation=name)` would load it."""
    inner = pretrained(model)
    if name == "flex_attention" and inner.device.type in ("cpu", "mps"):
        raise Declined(f"PyTorch's flex attention has no backward pass on {inner.device.type}")
    with quiet():
        if _attention(model) != {name} and hasattr(inner, "set_attn_implementation"):
            try:
                inner.set_attn_implementation(name)
            except ValueError as error:  # only the message's first sentence gives the reason
                raise Declined(str(error).partition(". ")[0]) from error
        # Some models fix their attention when they are built, and ignore the call above.
        if _attention(model) != {name}:
            model = _rebuilt(model, name)
    if _attention(model) != {name}:
        raise Declined(f"the model falls back from {name} to {', '.join(_attention(model))}")
    return model


def _attention(model: Any) -> set[str]:
    config = pretrained(model).config
    return {config._attn_implementation, text_part(config)._attn_implementation}


def _rebuilt(model: Any, attention: str) -> Any:
    inner = pretrained(model)
    with torch.random.fork_rng(devices=[]):
        twin = type(inner)._from_config(copy.deepcopy(inner.config), attn_implementation=attention)
        if model is not inner and hasattr(model, "active_peft_config"):
            twin = type(model)(twin, model.active_peft_config, model.active_adapter)
    ours, theirs = tensors_of(model), tensors_of(twin)
    if ours.keys() != theirs.keys() or "forward" in vars(inner):
        raise Declined(
            f"this model must be built again to use {attention} attention, and it has been changed "
            f'since it was built. Load it with attn_implementation="{attention}"'
        )
    for name, tensor in theirs.items():
        tensor.data = ours[name].data
        tensor.requires_grad = ours[name].requires_grad
    return twin.train(model.training)


def set_cache(model: Any, on: bool) -> None:
    for config in configs(model):
        if hasattr(config, "use_cache"):
            config.use_cache = on


def as_reference(model: Any) -> Any:
    """`model`, or its replacement, in training mode with eager attention and no cache."""
    model = with_attention(model.train(), "eager")
    set_cache(model, False)
    return model
