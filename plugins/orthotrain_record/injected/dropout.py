"""Turns dropout off, since its masks depend on how a batch is split."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn

_KINDS = ["dropout", "alpha_dropout", "feature_dropout", "feature_alpha_dropout"]


def patch_functions() -> None:
    """Every dropout of `nn` and `nn.functional` goes through `_VF`."""
    for name in [*_KINDS, *(f"{kind}_" for kind in _KINDS)]:
        patched = _without_dropout(getattr(torch, name), 1, "p")
        setattr(torch, name, patched)
        setattr(torch._VF, name, patched)
    attention = _without_dropout(nn.functional.scaled_dot_product_attention, 4, "dropout_p")
    nn.functional.scaled_dot_product_attention = attention


def patch_modules(modules: Iterable[Any]) -> None:
    """Some modules hand their rate to a kernel of their own, or draw their own masks."""
    for module in modules:
        kind = type(module).__name__
        if isinstance(module, (nn.RNNBase, nn.MultiheadAttention)):
            module.dropout = 0.0
        elif isinstance(module, nn.modules.dropout._DropoutNd) or kind == "StochasticDepth":
            module.p = 0.0
        elif kind.endswith("DropPath"):
            module.drop_prob = 0.0
        elif isinstance(module, torch.jit.ScriptModule) and "Dropout" in str(module.original_name):
            module.eval()


def _without_dropout(function: Callable[..., Any], place: int, keyword: str) -> Callable[..., Any]:
    @functools.wraps(function)
    def patched(*args: Any, **kwargs: Any) -> Any:
        if len(args) > place:
            return function(*args[:place], 0.0, *args[place + 1 :], **kwargs)
        return function(*args, **{**kwargs, keyword: 0.0})

    # TorchScript can't compile the wrapper, so it is told which operator that stands for.
    torch.jit._builtins._register_builtin(patched, f"aten::{function.__name__}")
    return patched
