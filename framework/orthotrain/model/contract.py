"""What the trainer asks of any model: how it is built, and what it says about itself."""

import inspect
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn

from orthotrain.config import ModelConfig
from orthotrain.config.import_paths import import_named
from orthotrain.errors import UsageError
from orthotrain.registry import Ops
from orthotrain.system.deferred_init import build_unfilled
from orthotrain.system.generators import restoring_generators, seed_generators
from orthotrain.system.unfilled import convert, fill, values_of


def build_model(config: ModelConfig, ops: Ops, *, seed: int = 0) -> nn.Module:
    """The model on `ops.device`. Its weights are drawn on the CPU, from `seed` alone.

    A module of your own is built as `cls(config, ops)` and called like `Decoder`:
    `module(tokens, targets=None, *, key=None)` gives logits, or the summed loss.
    """
    model = placed(unfilled_model(config, ops, seed), ops)
    fill(model.parameters())
    return model


def unfilled_model(config: ModelConfig, ops: Ops, seed: int) -> nn.Module:
    """The model, still on the CPU, with weights that are drawn when they are filled."""
    with restoring_generators(cpu := torch.device("cpu")):
        # The CPU generator reads only 32 bits, so fold the seed's upper half in.
        seed_generators((seed ^ (seed >> 32) * 0x9E3779B9) & 0xFFFFFFFF, cpu)
        return build_unfilled(
            partial(build_module, "_target_", config._target_, config=config, ops=ops)
        )


def placed(model: nn.Module, ops: Ops, device: torch.device | None = None) -> nn.Module:
    """The model on `device`, or else the ops', with weights in fp32 or wider."""
    device, dtype = device or ops.device, torch.promote_types(ops.dtype, torch.float32)
    for weight in filter(values_of, model.parameters()):
        convert(weight, device, dtype)
    model = model.to(device)  # `to(dtype)` would make a complex buffer real
    return model.double() if dtype == torch.float64 else model.float()


def described(model: Any, asked: ModelConfig) -> ModelConfig:
    """The settings to record for a module that a script gave.

    One that has a `ModelConfig` can be built again from it. Any other is recorded as `<Class>`.
    """
    if not isinstance(model, nn.Module):
        raise UsageError(f"model= takes a torch.nn.Module, not {model!r}.")
    kind, own = type(model), getattr(model, "config", None)
    if isinstance(own, ModelConfig):
        with suppress(ImportError, AttributeError, ValueError):
            if import_named(own._target_) is kind:
                return replace(own)
        asked = own
    return replace(asked, _target_=f"<{kind.__name__}>")


def takes(module: nn.Module, parameter: str) -> bool:
    return parameter in inspect.signature(module.forward).parameters


def takes_key(model: nn.Module) -> bool:
    """Whether it is called like `Decoder`, which a subclass may spell with `**keywords`."""
    parameters = inspect.signature(model.forward).parameters.values()
    passes_on = any(x.kind is x.VAR_KEYWORD for x in parameters)
    return takes(model, "key") or (passes_on and (takes(model, "targets") or hasattr(model, "ops")))


def keeps_contract(model: nn.Module) -> bool:
    """Whether every module's own class sets `keeps_contract = True`, and no hook is on any.

    That promises a causal pass with a summed loss, which uses every parameter and changes none. A
    run then skips its checks of those, and saves work that guards against their failing. A subclass
    doesn't inherit the promise.
    """
    return not has_hooks(model) and all(
        (type(module) is nn.ModuleList or vars(type(module)).get("keeps_contract"))
        and "forward" not in vars(module)
        for module in model.modules()
    )


def has_hooks(model: nn.Module) -> bool:
    """Whether a hook is meant to see each call, and in its usual form.

    One that sets `is_bookkeeping = True` reads no tensor, and isn't missed in a graph's replay.
    """
    kinds = "_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks"
    tables = [getattr(torch.nn.modules.module, f"_global{kind}") for kind in kinds]
    tables += [getattr(module, kind) for module in model.modules() for kind in kinds]
    return not all(getattr(x, "is_bookkeeping", False) for one in tables for x in one.values())


def parameter_count(config: ModelConfig) -> int:
    """How many parameters the model has at least, if its class can say before it is built."""
    count = own_attribute(config._target_, "parameter_count")
    return int(count(config)) if count else 0


def own_attribute(path: str, name: str) -> Any:
    """What the class at `path` itself says under `name`, or None. A subclass may differ in it."""
    with suppress(ImportError, AttributeError, ValueError, TypeError):  # building it will say why
        return vars(import_named(path)).get(name)


def build_module(field: str, path: str, **arguments: Any) -> nn.Module:
    """Build the class at `path`, the value of `model.<field>`. `arguments` go by position."""
    setting, call = f"model.{field}={path}", f"cls({', '.join(arguments)})"
    if path.startswith("<"):
        raise UsageError(
            f"A script gave this run its model, {path}, which can't be built from its settings.\n"
            "Build it yourself, and give it as model= with this run in resume or init_from."
        )
    try:
        target = import_named(path)
    except (ImportError, AttributeError, ValueError) as error:
        raise UsageError(f"{setting} can't be imported: {error}") from error
    if getattr(target, "__module__", "").startswith("torch."):
        raise UsageError(f"{setting} is one of PyTorch's own. Name a class that takes {call}.")
    try:
        inspect.signature(target).bind(*arguments.values())
    except (TypeError, ValueError) as error:
        raise UsageError(f"{setting} can't be built as {call}: {error}.") from error
    module = target(*arguments.values())
    if not isinstance(module, nn.Module):
        raise UsageError(f"{setting} must build a torch.nn.Module.")
    return module


def flops_per_token(model: nn.Module, config: ModelConfig) -> float:
    """FLOPs of forward's and backward's matrix products.

    It leaves out recompute, frozen weights' gradients, and the scores that the causal mask or a
    window hides.
    """
    weights = sum(p.numel() for p in model.parameters() if p.ndim >= 2)
    frozen = sum(p.numel() for p in model.parameters() if p.ndim >= 2 and not p.requires_grad)
    if not config.tie_embeddings:  # the embedding is only looked up
        table = (config.vocab_size or 0) * config.width
        weights, frozen = weights - table, max(0, frozen - table)
    length = config.sequence_length
    windows = [min(window or length, length) for window in config.windows]
    keys = sum(window - window**2 / (2 * length) for window in windows)  # per query, on average
    return 6.0 * (weights + 2 * keys * config.heads * config.head_size) - 2.0 * frozen
