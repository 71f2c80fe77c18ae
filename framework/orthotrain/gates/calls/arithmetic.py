"""Runs a reference in another arithmetic than it was written for: wider, or coarser."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from orthotrain.ops.contract import COARSE_EPSILONS

Function = Callable[..., Any]

PRODUCTS = {
    *("matmul", "__matmul__", "__rmatmul__", "mm", "bmm", "mv", "dot", "einsum", "tensordot"),
    *("addmm", "baddbmm", "addbmm", "addmv", "linear", "bilinear", "scaled_dot_product_attention"),
    *(f"conv{kind}{n}d" for kind in ("", "_transpose") for n in (1, 2, 3)),
}


def is_wide_float(x: object) -> bool:
    """Whether it is a float tensor of 16 bits or more. FP8 has no arithmetic, and must stay FP8."""
    return isinstance(x, Tensor) and x.is_floating_point() and x.itemsize > 1


def in_float64(reference: Function) -> Function:
    """The reference with float64 wherever it asks for fp32, as `x.float()` does."""

    def call(*args: Any, **kwargs: Any) -> Any:
        with _Widening():
            return reference(*args, **kwargs)

    return call


class _Widening(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name == "view" and isinstance(args[-1], torch.dtype):  # it means the bits of fp32
            return func(args[0].float() if args[0].dtype == torch.float64 else args[0], args[-1])
        if name == "float":
            return args[0].double()
        # What an operator writes to must stay the same tensor.
        kept = [kwargs.get("out"), args[0] if args and _is_in_place(name) else None]
        given = tree_leaves((args, kwargs))
        mixes = any(isinstance(x, Tensor) and x.dtype == torch.float64 for x in given)

        def widen(x: Any) -> Any:
            if isinstance(x, Tensor) and mixes and all(x is not one for one in kept):
                return x.double() if x.dtype == torch.float32 else x
            return torch.float64 if x is torch.float32 else x

        if any(getattr(x, "dtype", x) is torch.float32 for x in given):
            args, kwargs = tree_map(widen, (args, kwargs))
        result = func(*args, **kwargs)
        # A new tensor, such as an accumulator from torch.zeros, has the default dtype.
        is_new = isinstance(result, Tensor) and not any(isinstance(x, Tensor) for x in given)
        return result.double() if is_new and result.dtype == torch.float32 else result


def _is_in_place(name: str) -> bool:
    return name.startswith(("__i", "__set")) or (name.endswith("_") and not name.endswith("__"))


def rounded(x: Tensor, epsilon: float, scale: float = 1.0, *, truncate: bool = False) -> Tensor:
    """`x` as a type with this epsilon and no limit on its range would hold `x * scale`."""
    mantissa, exponent = torch.frexp(x.detach().double() * scale)
    steps = mantissa * (2 / epsilon)
    mantissa = (steps.trunc() if truncate else steps.round()) * (epsilon / 2)
    return (torch.ldexp(mantissa, exponent) / scale).to(x.dtype)


def computing_in(kind: str, reference: Function, scale: float, *, in_place: bool) -> Function:
    """The reference, rounding as a kernel with `computes_in=kind` may, forward and backward.

    TF32 and FP8 are types of a product's operands, and tensor cores truncate to TF32. Any value may
    be held in bf16, and so it may in the others if the reference has no product. Another `scale`
    gives other rounding errors of the same size.
    """
    coarse = partial(rounded, epsilon=COARSE_EPSILONS[kind], scale=scale, truncate=kind == "tf32")

    def call(*args: Any, **kwargs: Any) -> Any:
        if kind != "bf16":
            with _Rounding(coarse, everywhere=False) as mode:
                returned = reference(*args, **kwargs)
            if mode.met_a_product or in_place:
                return returned
        mode = _Rounding(coarse, everywhere=True)
        if not in_place:
            args, kwargs = tree_map_only(Tensor, mode.operand, (args, kwargs))
        with mode:
            return reference(*args, **kwargs)

    return call


def products_in(dtype: torch.dtype, scales: Iterator[float]) -> TorchFunctionMode:
    """Rounds the operands of each product to `dtype`, as a kernel on tensor cores must.

    It may first fold a coefficient into one, so each use of a value takes the next of `scales` and
    gets an error of its own. Errors then keep the size of the terms, even where those cancel.
    """
    epsilon = torch.finfo(dtype).eps
    return _Rounding(lambda x: rounded(x, epsilon, next(scales)), everywhere=False)


class _Rounding(TorchFunctionMode):
    def __init__(self, coarse: Callable[[Tensor], Tensor], *, everywhere: bool) -> None:
        self.coarse, self.everywhere, self.met_a_product = coarse, everywhere, False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if is_product := getattr(func, "__name__", "") in PRODUCTS:
            self.met_a_product = True
            operands = {name: x for name, x in kwargs.items() if name != "out"}
            args, operands = tree_map_only(Tensor, self.operand, (args, operands))
            kwargs = kwargs | operands
        result = func(*args, **kwargs)
        if not is_wide_float(result) or any(result is x for x in tree_leaves((args, kwargs))):
            return result
        if self.everywhere and not result._is_view() and func is not Tensor.detach:
            result = self.operand(result)
        if result.requires_grad and (is_product or self.everywhere):
            result.register_hook(
                lambda gradient: gradient if gradient is None else self.coarse(gradient)
            )
        return result

    def operand(self, x: Tensor) -> Tensor:
        """A rounded copy, through which the gradient passes unchanged."""
        if not is_wide_float(x):
            return x
        copy = x.clone()
        copy.data.copy_(self.coarse(x))
        return copy
