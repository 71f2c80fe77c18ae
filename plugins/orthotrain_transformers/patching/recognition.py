"""Walks a model, and tries each patch on the modules that it might fit."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from orthotrain import Declined
from orthotrain_transformers.library import error_summary
from orthotrain_transformers.patching import attention, loss, mlp, norms, rope
from orthotrain_transformers.patching.kernels import Kernels
from orthotrain_transformers.patching.probes import is_projection

# Each patch, with which modules to try and the class that raises `Declined` if one doesn't fit.
PATCHES: dict[str, tuple[Any, Any]] = {
    "rmsnorm": (norms.is_candidate, norms.Norm),
    "qkv_rope": (attention.is_candidate, rope.QkvRope),
    "attention": (attention.is_candidate, attention.Attention),
    "mlp": (lambda x: mlp.is_candidate(x) and not attention.is_candidate(x), mlp.Mlp),
    "loss": (lambda x: False, loss.Loss),  # it is tried on the model itself
}


def recognised(model: Any, kernels: Kernels) -> tuple[dict[str, dict[str, Any]], dict[str, str]]:
    """For each patch, what it would install in each module by name, and why others don't fit."""
    found: dict[str, dict[str, Any]] = {patch: {} for patch in PATCHES}
    reasons: dict[str, dict[str, None]] = {patch: {} for patch in PATCHES}
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.default_generator.manual_seed(0)
        for name, module in _modules(model, "", set()):
            for patch, (is_candidate, kind) in PATCHES.items():
                if not (module is model if patch == "loss" else is_candidate(module)):
                    continue
                try:
                    if "forward" in vars(module) and patch not in ("loss", "attention"):
                        raise Declined("something else has replaced its forward")
                    found[patch][name] = kind(module, kernels)
                except Exception as error:  # a module may raise anything on a probe
                    why = error if isinstance(error, Declined) else error_summary(error)
                    reasons[patch][f"{type(module).__name__}: {why}"] = None
    return found, {
        patch: "; ".join(why) or "the model has no module of that kind"
        for patch, why in reasons.items()
        if why or not found[patch]
    }


def _modules(module: nn.Module, name: str, seen: set[int]) -> Iterator[tuple[str, nn.Module]]:
    """`named_modules`, but for what is inside a projection, such as an adapter."""
    if id(module) not in seen and not is_projection(module):
        seen.add(id(module))
        yield name, module
        for part, child in module.named_children():
            yield from _modules(child, f"{name}.{part}".lstrip("."), seen)
