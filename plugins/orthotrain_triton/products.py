"""What matrix products share: fp32 results with no cast after them, and the order of tiles."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from orthotrain import custom_op, take_gradient
from orthotrain_triton.launching import from_the_end, launch

SCALED_BLOCK = 2048


def as_rows(x: Tensor) -> Tensor:
    return x.reshape(-1, x.shape[-1])


def multiply_into(out: Tensor, a: Tensor, b: Tensor, *, add: bool = False) -> None:
    """out = a b, or out += a b."""
    if out.dtype == a.dtype or not out.is_cuda:
        out.addmm_(a.to(out.dtype), b.to(out.dtype), beta=int(add))
    elif add:
        torch.addmm(out, a, b, out_dtype=out.dtype, out=out)
    else:
        torch.mm(a, b, out_dtype=out.dtype, out=out)


def as_leaf(weight: Tensor | None) -> Tensor | None:
    """What to keep of a weight for `take_gradient`, which has nothing for any other tensor."""
    return None if torch.compiler.is_compiling() or weight is None or weight.grad_fn else weight


def weight_gradient(grad: Tensor, x: Tensor, dtype: torch.dtype, leaf: Tensor | None) -> Tensor:
    """The gradient of w in x wᵀ, in w's own `dtype`, added to the sum so far if `leaf` has one."""
    if (total := take_gradient(leaf)) is None:
        total = _weight_gradient(grad, x, dtype)
    else:
        multiply_into(total, as_rows(grad).T, as_rows(x), add=True)
    return total


@custom_op("orthotrain_triton::weight_gradient")
def _weight_gradient(grad: Tensor, x: Tensor, dtype: torch.dtype) -> Tensor:
    out = _empty_gradient(grad, x, dtype)
    multiply_into(out, as_rows(grad).T, as_rows(x))
    return out


@_weight_gradient.register_fake
def _empty_gradient(grad: Tensor, x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.new_empty((grad.shape[-1], x.shape[-1]), dtype=dtype)


def scaled(x: Tensor, factor: Tensor, dtype: torch.dtype, leaf: Tensor | None) -> Tensor:
    """x · factor in `dtype`, added to the sum of `leaf`'s gradients so far if it has one."""
    total = take_gradient(leaf)
    return _scaled(x, factor, dtype) if total is None else _scale_into(total, x, factor, add=True)


@custom_op("orthotrain_triton::scaled")
def _scaled(x: Tensor, factor: Tensor, dtype: torch.dtype) -> Tensor:
    return _scale_into(_empty_scaled(x, factor, dtype), x, factor, add=False)


def _scale_into(out: Tensor, x: Tensor, factor: Tensor, *, add: bool) -> Tensor:
    grid = (triton.cdiv(x.numel(), SCALED_BLOCK),)
    launch(_scale_kernel, grid, x, x.contiguous(), factor, out, x.numel(), add, SCALED_BLOCK)
    return out


@_scaled.register_fake
def _empty_scaled(x: Tensor, factor: Tensor, dtype: torch.dtype) -> Tensor:
    return x.new_empty(x.shape, dtype=dtype)


@triton.jit
def _scale_kernel(
    x: tl.tensor,
    factor: tl.tensor,
    out: tl.tensor,
    size: tl.tensor,
    ADD: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    at = from_the_end().to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(x + at, at < size) * tl.load(factor)
    if ADD:
        values += tl.load(out + at, at < size)
    tl.store(out + at, values, at < size)


@triton.jit
def place(tile: tl.tensor, down: tl.tensor, across: tl.tensor, band: tl.tensor) -> tl.tuple:
    """A tile's row and column. Tiles go down `band` rows at a time, which stay in the L2 cache."""
    top = tile // (band * across) * band
    within, height = tile % (band * across), tl.minimum(down - top, band)
    return top + within % height, within // height
