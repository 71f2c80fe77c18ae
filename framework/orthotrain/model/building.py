"""Builds the module that `model._target_` names."""

import pkgutil

import torch
from torch import nn

from orthotrain.config import ModelConfig
from orthotrain.errors import UsageError
from orthotrain.registry import Ops


def build_model(config: ModelConfig, ops: Ops, *, seed: int = 0) -> nn.Module:
    """The model on `ops.device`. Its weights are drawn on the CPU, from `seed` alone.

    A module of your own is built as `cls(config, ops)` and called like `Decoder`:
    `module(tokens, targets=None, *, key=None)` gives logits, or the summed loss.
    """
    try:
        target = pkgutil.resolve_name(config._target_)
    except (ImportError, AttributeError, ValueError) as error:
        raise UsageError(f"model._target_={config._target_} can't be imported: {error}") from error
    with torch.random.fork_rng(devices=[]):
        # The CPU generator reads only 32 bits, so fold the seed's upper half in.
        torch.default_generator.manual_seed((seed ^ (seed >> 32) * 0x9E3779B9) & 0xFFFFFFFF)
        model = target(config, ops)
    if not isinstance(model, nn.Module):
        raise UsageError(f"model._target_={config._target_} must build a torch.nn.Module.")
    return model.to(ops.device, torch.promote_types(ops.dtype, torch.float32))
