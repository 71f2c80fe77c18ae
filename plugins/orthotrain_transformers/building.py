"""Builds a small, randomly initialised model with the architecture of a full-size config."""

import copy
from typing import Any

import torch

from orthotrain import UsageError
from orthotrain_transformers import depth, inputs, samples, settings
from orthotrain_transformers.heads import classes_of
from orthotrain_transformers.library import error_summary, quiet, text_part
from orthotrain_transformers.widths import Fields, narrowed, with_small_media

HEAD_SIZES = (16, 32, 48)  # tried in turn: partial RoPE may need a larger head to fit
MAX_PARAMETERS = 20_000_000


def small_model(config: Any, kind: Any, seed: int) -> Any:
    """A small model of the class `kind` that trains, or else a `UsageError`."""
    if kind.config_class is type(text_part(config)):
        config = text_part(config)
    errors = []
    with quiet(), torch.random.fork_rng(devices=[]):
        for head_size in HEAD_SIZES:
            try:
                return _shallowest(config, kind, head_size, seed)
            except Exception as error:  # a model may raise anything on sizes that it dislikes
                errors.append(error)
    raise UsageError(
        f"A small {kind.__name__} can't be built and trained. {error_summary(errors[0])}"
    ) from errors[0]


def _shallowest(config: Any, kind: Any, head_size: int, seed: int) -> Any:
    text = None if text_part(config) is config else "text_config"
    fields = with_small_media(narrowed(config, head_size), 2 * head_size)
    fields = depth.with_shallow_parts(fields, text)

    def build(layers: Fields, device: str) -> Any:
        whole = fields | {text: layers} if text else layers
        with torch.device(device):
            return _construct(type(config), whole, kind)

    def layer_list(layers: Fields) -> torch.nn.ModuleList:
        model = build(layers, "meta")
        return depth.layers_of(
            getattr(model, "text_model", None) or model.get_decoder() if text else model, layers
        )

    def checked_model(layers: Fields) -> Any:
        size = sum(parameter.numel() for parameter in build(layers, "meta").parameters())
        if size > MAX_PARAMETERS:
            raise ValueError(f"it still has {size:,} parameters, over {MAX_PARAMETERS:,}")
        torch.default_generator.manual_seed(seed)
        return _checked_trainable(_with_noisy_constants(build(layers, "cpu")))

    deep = fields[text] if text else fields
    every_layer = layer_list(deep)
    lists = depth.lists_of_kinds(deep, len(every_layer))
    kinds = depth.layer_kinds(every_layer, deep, lists)
    for layers in depth.shallower(deep, kinds):
        try:
            if set(depth.layer_kinds(layer_list(layers), layers, lists)) == set(kinds):
                return checked_model(layers)
        except Exception:  # try a deeper one, up to the config's own depth
            continue
    return checked_model(deep)


def _construct(config_class: Any, fields: Fields, kind: Any) -> Any:
    config = config_class(**_without_implementations(copy.deepcopy(fields)))
    is_causal = kind.__name__ == classes_of("causal").get(config.model_type)
    if is_causal and hasattr(config, "is_decoder"):
        config.is_decoder = True
    if getattr(text_part(config), "pad_token_id", None) is None:
        text_part(config).pad_token_id = 0  # a classifier needs one to take a batch
    if config.is_encoder_decoder and getattr(config, "decoder_start_token_id", None) is None:
        config.decoder_start_token_id = 0
    return kind._from_config(config, attn_implementation="eager").float().train()


def _without_implementations(fields: Fields) -> Fields:
    """Drops fields such as `_attn_implementation`, which can name code on the hub to run."""
    return {
        name: _without_implementations(value) if isinstance(value, dict) else value
        for name, value in fields.items()
        if "_implementation" not in str(name)
    }


@torch.no_grad()
def _with_noisy_constants(model: Any) -> Any:
    """Adds noise to constant parameters, since a scale of 0 would hide a layer's faults."""
    for parameter in model.parameters():
        if parameter.is_floating_point() and parameter.unique().numel() == 1:
            parameter += 0.02 * torch.randn_like(parameter)
    return model


def _checked_trainable(model: Any) -> Any:
    """`model`, once a copy of it has given a finite loss and finite gradients."""
    trial = settings.as_reference(copy.deepcopy(model))
    answer = samples.own_loss(trial, inputs.random_batch(trial, (19, 11), seed=0))
    total = answer[0] if isinstance(answer, tuple) else answer
    total.backward()
    gradients = [p.grad for p in trial.parameters() if p.grad is not None]
    if not all(tensor.isfinite().all() for tensor in (total, *gradients)):
        raise ValueError("its loss or its gradients aren't finite")
    return model
