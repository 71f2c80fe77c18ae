"""Runs a reference in another arithmetic than it was written for: wider, coarser, or perturbed.

A perturbed run is a *sample* of what a sound kernel may give. The yardstick is one such sample. It
says too little where a result has few values, where the true gradient vanishes, or where a result
jumps, as a choice among ties and a quantised value do.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from orthotrain.gates.calls.evaluation import leaf
from orthotrain.measures import FP32_EPSILON, is_wide_float, largest_finite
from orthotrain.ops.contract import COARSE_EPSILONS

Function = Callable[..., Any]

SUM_ROUNDINGS = 4  # a sum of an argument's values is off by this many roundings of the largest
MOST_RELATIVE = 2.0**-10  # so that a mask's -1e9 doesn't drown the values beside it
TINY = 1e-30  # breaks the ties in a tensor of zeros
CHOICES = {"topk", "sort", "argsort", "max", "argmax", "min", "argmin", "median", "kthvalue"}
PRODUCTS = {
    *("matmul", "__matmul__", "__rmatmul__", "mm", "bmm", "mv", "dot", "einsum", "tensordot"),
    *("addmm", "baddbmm", "addbmm", "addmv", "linear", "bilinear", "scaled_dot_product_attention"),
    *(f"conv{kind}{n}d" for kind in ("", "_transpose") for n in (1, 2, 3)),
}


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


class ThroughLogSumExp(TorchFunctionMode):
    """Gets probabilities as exp(x - logsumexp(x)), as a kernel that saves only that sum must.

    The sum rounds at the size of the largest logit, which PyTorch's own softmax never shows. In
    backward it may get each row's total by another sum, which then doesn't cancel a weight of 1.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), dict(kwargs or {})
        result = func(*args, **kwargs)
        if name == "cross_entropy" and args[0].ndim > 1 and not args[1].is_floating_point():
            x, _ = args[0], kwargs.pop("label_smoothing", None)
            gap = x - x.logsumexp(1, keepdim=True) - x.log_softmax(1)
            return result + torch.nn.functional.nll_loss(gap, *args[1:], **kwargs)
        dim = args[1] if args[1:] else kwargs.get("dim")
        if name not in ("softmax", "log_softmax") or not args or dim is None:
            return result
        x = args[0].to(result.dtype)
        sums, tops = x.logsumexp(dim, keepdim=True), list[float]()
        result = (x - sums).exp() if name == "softmax" else x - sums
        if result.requires_grad:
            result.register_hook(lambda gradient: tops.append(largest_finite(gradient)))
            sums.register_hook(lambda gradient: gradient + SUM_ROUNDINGS * FP32_EPSILON * tops[0])
        return result


def jitter(number: int, epsilon: float) -> Callable[[Tensor], Tensor]:
    """Makes the inputs of sample `number`: in fp32, each value moved by up to `epsilon` of itself.

    Samples come in pairs that move in opposite directions, so each pair breaks a tie both ways.
    """
    generator = torch.Generator().manual_seed(number // 2)

    def move(x: Tensor) -> Tensor:
        if not is_wide_float(x):
            return leaf(x)
        values = x.detach().to(torch.promote_types(x.dtype, torch.float32))
        size, top = values.abs().nan_to_num(0, 0, 0), largest_finite(values)
        summed = (size * MOST_RELATIVE).clamp(max=SUM_ROUNDINGS * FP32_EPSILON * top)
        reach = size * epsilon + summed + (0 if top else TINY)
        shares = torch.rand(x.shape, generator=generator).to(x.device) * 2 - 1
        return leaf(x, values + (-1) ** number * shares * reach)

    return move


def dither(number: int) -> float:
    """A scale from 1 to 2 for sample `number`, under which values round differently."""
    return float(2 ** ((number + 1) * (math.sqrt(5) - 1) / 2 % 1))


def saving_in(dtype: torch.dtype, number: int) -> torch.autograd.graph.saved_tensors_hooks:
    """Rounds what forward saves for backward, as a kernel that keeps only its output does."""

    def pack(x: Tensor) -> Tensor:
        if not is_wide_float(x):
            return x
        stored = rounded(rounded(x, 2 * FP32_EPSILON, dither(number)), torch.finfo(dtype).eps)
        return stored + (x.detach() - stored).nan_to_num(0) / 16  # so that no broken tie comes back

    return torch.autograd.graph.saved_tensors_hooks(pack, lambda x: x)


def spread(truth: Tensor, samples: Sequence[Tensor]) -> Tensor:
    """For each value, the furthest that a sample is from the truth."""
    furthest = torch.zeros_like(truth, dtype=torch.float64)
    for sample in samples:
        furthest = furthest.maximum((sample.double() - truth).abs_().nan_to_num_(0, 0, 0))
    return furthest


class Rankings(TorchFunctionMode):
    """Keeps the values that a reference chooses among, in which it may meet ties."""

    def __init__(self, ranked: list[Tensor]) -> None:
        self.ranked = ranked

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") in CHOICES and args and is_wide_float(args[0]):
            self.ranked.append(args[0].detach().clone())
        return func(*args, **kwargs or {})


def sound_choices(
    got: Tensor, truth: Tensor, samples: Sequence[Tensor], ranked: Sequence[Tensor]
) -> Tensor:
    """Which values of an integer, boolean or FP8 result are right.

    Those are the ones that the truth or a sample has. So is another index of an equal value in a
    tensor that was `ranked`, unless it is given twice.
    """
    values, wanted = got.double(), truth.double()
    right = values == wanted
    for sample in samples:
        right |= values == sample.double()
    if got.dtype not in (torch.int32, torch.int64) or not got.numel():
        return right
    for x in ranked:
        for axis in range(x.ndim):
            right |= _point_at_equals(x, axis, got, truth)
    if got.ndim > 1 and not any(_repeats(one).any() for one in (truth, *samples)):
        right &= (values == wanted) | ~_repeats(got)
    return right


def _point_at_equals(x: Tensor, axis: int, a: Tensor, b: Tensor) -> Tensor | bool:
    """Where `a` and `b`, taken as indices along an axis of `x`, find the same value."""
    others = [*x.shape[:axis], *x.shape[axis + 1 :]]
    indices = [
        y.long() if y.ndim == x.ndim else y.long().unsqueeze(min(axis, y.ndim)) for y in (a, b)
    ]
    shape, size = indices[0].shape, x.shape[axis]
    if len(shape) != x.ndim or [*shape[:axis], *shape[axis + 1 :]] != others or not size:
        return False
    found = [x.double().gather(axis, index.clamp(0, size - 1)) for index in indices]
    return (found[0] == found[1]).reshape(a.shape) & (a >= 0) & (a < size)


def _repeats(x: Tensor) -> Tensor:
    """Which values occur more than once along the last axis."""
    ordered, x = x.sort().values.contiguous(), x.contiguous()
    return torch.searchsorted(ordered, x, right=True) - torch.searchsorted(ordered, x) > 1
