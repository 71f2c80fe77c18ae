"""Makes a small model with random weights, of a large one's class and kinds of layer."""

import copy
from collections.abc import Hashable, Iterator
from contextlib import suppress
from typing import Any

import torch
import transformers
from torch import nn

from orthotrain import UsageError
from orthotrain_transformers import inputs, samples, settings
from orthotrain_transformers.library import (
    any_layer,
    base_of,
    error_summary,
    quiet,
    tensors_of,
    text_part,
)
from orthotrain_transformers.shrinking import depth, widths
from orthotrain_transformers.shrinking.widths import Fields

HEAD_SIZES = (16, 32, 48)  # tried in turn: partial RoPE may need a larger head to fit
MOST_PARAMETERS = 30_000_000  # beside any tables of tokens. No config can shrink DETR's ResNet-50.


def shrunken(
    source: Any,
    kind: Any = None,
    *,
    seed: int = 0,
    same_inputs: bool = False,
    ids: dict[int, int] | None = None,
) -> Any:
    """A small model like `source`, which is a model, or a config for the class `kind`.

    From a config it is in fp32, with eager attention. From a model it has that one's attention,
    adapters, frozen parts, dtypes and checkpoints. Either way it is on the CPU, and
    `inputs.random_batch` makes a batch for it. With `same_inputs` it takes the source's own batches
    instead, or with `ids` too, those batches with each token replaced by its entry there.
    """
    model = base_of(source) if isinstance(source, nn.Module) else None
    if model is not None and not isinstance(model, transformers.PreTrainedModel):
        raise UsageError(
            f"{type(source).__name__} can't be shrunk: it isn't a model of Transformers or PEFT."
        )
    config, kind = (source, kind) if model is None else (model.config, type(model))
    attention = "eager" if model is None else config._attn_implementation
    errors: list[Exception] = []
    with quiet(), torch.random.fork_rng(devices=[]):
        config = _with_rope_sections(config, kind)
        for head_size in HEAD_SIZES:
            try:
                narrow = widths.narrowed(config, head_size, same_inputs=same_inputs, ids=ids)
                for fields in _shallowest_first(config, kind, narrow):
                    try:
                        torch.default_generator.manual_seed(seed)
                        small = _built(config, kind, fields, attention, "cpu")
                        _add_noise_to_constants(small)
                        _try_training(small, needs_batch=not same_inputs)
                        return small if model is None else _set_up_like(source, small)
                    except Exception as error:
                        errors.append(error)
            except Exception as error:  # a model may raise anything on sizes that it dislikes
                errors.append(error)
    raise UsageError(
        f"A small {kind.__name__} can't be built and trained. {error_summary(errors[0])}"
    ) from errors[0]


def _with_rope_sections(config: Any, kind: Any) -> Any:
    """How RoPE is shared among an image's axes must shrink, and a model may default that itself."""
    config = copy.deepcopy(config)
    if hasattr(config, "vision_config"):
        with suppress(Exception):  # it has no such sections, or no RoPE
            narrow = widths.narrowed(config, HEAD_SIZES[0], same_inputs=False, ids=None)
            modules = _built(config, kind, narrow, "eager", "meta").modules()
            sections = next(x.mrope_section for x in modules if hasattr(x, "mrope_section"))
            text_part(config).rope_parameters.setdefault("mrope_section", sections)
    return config


def _shallowest_first(config: Any, kind: Any, fields: Fields) -> Iterator[Fields]:
    """`fields` at each depth that keeps every kind of layer, and is small enough."""
    text = None if text_part(config) is config else "text_config"
    fields = depth.with_shallow_parts(fields, text)
    deep = fields[text] if text else fields

    def measured(layers: Fields) -> tuple[Fields, list[Hashable], int]:
        whole = fields | {text: layers} if text else layers
        model = _built(config, kind, whole, "eager", "meta")
        decoder = (getattr(model, "text_model", None) or model.get_decoder()) if text else model
        vocabulary = getattr(text_part(model.config), "vocab_size", None)
        size = sum(x.numel() for x in model.parameters() if x.shape[:1] != (vocabulary,))
        return whole, depth.layer_kinds(decoder, layers, deep), size

    _, kinds, _ = measured(deep)
    sizes = []
    for layers in [*depth.shallower(deep, kinds), deep]:
        with suppress(Exception):  # try a deeper one
            whole, kept, size = measured(layers)
            if set(kept) == set(kinds):
                sizes.append(size)
                yield from [whole] * (size <= MOST_PARAMETERS)
    if min(sizes) > MOST_PARAMETERS:
        raise ValueError(f"it still has {min(sizes):,} parameters, over {MOST_PARAMETERS:,}")


def _built(config: Any, kind: Any, fields: Fields, attention: str, device: str) -> Any:
    small = type(config)(**copy.deepcopy(fields))
    with torch.device(device):
        return kind._from_config(small, attn_implementation=attention).float().train()


@torch.no_grad()
def _add_noise_to_constants(model: Any) -> None:
    """A scale of 0 would hide a layer's faults."""
    for weight in model.parameters():
        if weight.is_floating_point() and weight.numel() and weight.min() == weight.max():
            weight += 0.02 * torch.randn_like(weight)


def _try_training(model: Any, needs_batch: bool) -> None:
    """Raises unless a copy gives a finite loss and finite gradients."""
    trial = settings.as_reference(copy.deepcopy(model))
    try:
        batch = inputs.random_batch(trial, (19, 11) if needs_batch else (9,), seed=0)
    except UsageError:
        if needs_batch:
            raise
        return
    answer = samples.own_loss(trial, batch)
    total = answer[0] if isinstance(answer, tuple) else answer
    total.backward()
    gradients = [p.grad for p in trial.parameters() if p.grad is not None]
    if not all(tensor.isfinite().all() for tensor in (total, *gradients)):
        raise ValueError("its loss or its gradients aren't finite")


def _set_up_like(model: Any, small: Any) -> Any:
    """`small`, with what was done to `model` after it was built."""
    base = base_of(model)
    for name, config in getattr(model, "peft_config", {}).items():
        config = copy.deepcopy(config)
        if not isinstance(vars(config).get("init_lora_weights", True), bool):
            config.init_lora_weights = True  # the other ways need data, or a GPU
        if model is base:
            small.add_adapter(config, name)
        elif small is base_of(small):
            small = type(model)(small, config, name)
        else:
            small.add_adapter(name, config)

    tensors = {any_layer(name): x for name, x in tensors_of(model).items()}
    for name, tensor in tensors_of(small).items():
        if (old := tensors.get(any_layer(name))) is not None and old.is_floating_point():
            tensor.data = tensor.data.to(old.dtype if old.itemsize > 1 else tensor.dtype)
    trained = {any_layer(name) for name, x in model.named_parameters() if x.requires_grad}
    for name, weight in small.named_parameters():
        weight.requires_grad_(any_layer(name) in trained)
    modules = dict(model.named_modules())
    for name, module in small.named_modules():
        if getattr(modules.get(name), "gradient_checkpointing", False):
            module.gradient_checkpointing = True
    if getattr(base, "_require_grads_hooks", None):
        small.enable_input_require_grads()
    return small.train(model.training)
