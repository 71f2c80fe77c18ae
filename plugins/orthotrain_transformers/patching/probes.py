"""Finds out what a module computes, by running its `forward` on a stand-in with small weights.

The module's own weights aren't read, so they may be quantised, sharded or not yet loaded.
"""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from orthotrain import Declined
from orthotrain_transformers.library import error_summary

WIDTH = 7  # of a stand-in's input and output; no real layer has it
SHAPE = 2, 3  # samples, tokens

# Two formulas made of these alone that agree on random inputs agree on all. A clamp or a dropout
# could stay hidden from a probe.
SMOOTH = frozenset(
    """
    get getitem dim size is_floating_point to float type type_as contiguous clone expand view
    reshape flatten unflatten transpose permute unsqueeze squeeze chunk split cat stack
    linear add sub mul div truediv neg pow square sqrt rsqrt reciprocal mean sum rms_norm
    radd rsub rmul rdiv rtruediv iadd imul silu sigmoid gelu tanh erf
    """.split()  # noqa: SIM905
)


class Projection(nn.Module):
    """A random matrix in a projection's place. One that reads the layer's input keeps its size."""

    def __init__(self, outputs: int) -> None:
        super().__init__()
        self.outputs = outputs
        self.matrix: Tensor | None = None

    def forward(self, x: Tensor) -> Tensor:
        with torch._C.DisableTorchFunction():
            if self.matrix is None:
                rows = self.outputs if x.shape[-1] == WIDTH else WIDTH
                self.matrix = torch.randn(rows, x.shape[-1]) / x.shape[-1] ** 0.5
            return x @ self.matrix.T


def is_projection(module: Any) -> bool:
    """PEFT's layers and quantised ones have these too."""
    return hasattr(module, "in_features") and hasattr(module, "out_features")


def stand_in(module: nn.Module, children: dict[str, Any], weights: dict[str, Tensor]) -> Any:
    """The module with these in place of its own, random projections, and no hooks."""
    twin = copy.copy(module)
    vars(twin).update(vars(nn.Module()) | weights)
    vars(twin).pop("forward", None)
    for name, child in module.named_children():
        if name in children:
            setattr(twin, name, children[name])
        elif is_projection(child):
            setattr(twin, name, Projection(getattr(child, "out_features")))  # noqa: B009
        else:
            setattr(twin, name, stand_in(child, {}, {}))
    return twin


def projections_of(twin: nn.Module) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """The matrices of a stand-in that has run: those that read its input, and the others."""
    used = {n: x.matrix for n, x in twin.named_children() if isinstance(x, Projection)}
    inputs = {n: x for n, x in used.items() if x is not None and x.shape[1] == WIDTH}
    return inputs, {n: x for n, x in used.items() if x is not None and n not in inputs}


class _Watcher(TorchFunctionMode):
    def __init__(self, allowed: frozenset[str]) -> None:
        self.allowed = allowed

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = func.__name__.strip("_"), kwargs or {}
        drops_nothing = name == "dropout" and kwargs.get("p") == 0
        if name not in self.allowed and not drops_nothing:
            raise Declined(f"it calls {name}")
        return func(*args, **kwargs)


def probe(twin: nn.Module, *args: Any, also: tuple[str, ...] = (), **kwargs: Any) -> Any:
    """The stand-in's result. `Declined` if it calls anything but smooth functions and `also`."""
    try:
        with _Watcher(SMOOTH | set(also)):
            return twin.forward(*args, **kwargs)
    except Declined:
        raise
    except Exception as error:  # a module may raise anything on inputs that it dislikes
        raise Declined(f"it takes other inputs ({error_summary(error)})") from error


def agree(got: Any, want: Tensor) -> bool:
    """To within fp32's rounding. The two forms of GELU are further apart than that."""
    if not isinstance(got, Tensor) or got.shape != want.shape:
        return False
    return bool((got - want).norm() <= 1e-5 * want.norm())
