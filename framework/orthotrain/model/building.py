"""Builds the modules that `model._target_` and `model.block` name."""

import inspect
from typing import Any

import torch
from torch import nn

from orthotrain.config import ModelConfig
from orthotrain.errors import UsageError
from orthotrain.naming import import_named
from orthotrain.registry import Ops


def build_model(config: ModelConfig, ops: Ops, *, seed: int = 0) -> nn.Module:
    """The model on `ops.device`. Its weights are drawn on the CPU, from `seed` alone.

    A module of your own is built as `cls(config, ops)` and called like `Decoder`:
    `module(tokens, targets=None, *, key=None)` gives logits, or the summed loss.
    """
    with torch.random.fork_rng(devices=[]):
        # The CPU generator reads only 32 bits, so fold the seed's upper half in.
        torch.default_generator.manual_seed((seed ^ (seed >> 32) * 0x9E3779B9) & 0xFFFFFFFF)
        model = build_module("_target_", config._target_, config=config, ops=ops)
    return model.to(ops.device, torch.promote_types(ops.dtype, torch.float32))


def build_module(field: str, path: str, **arguments: Any) -> nn.Module:
    """Build the class at `path`, the value of `model.<field>`. `arguments` go by position."""
    setting, call = f"model.{field}={path}", f"cls({', '.join(arguments)})"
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
