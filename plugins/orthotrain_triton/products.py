"""What matrix products share: fp32 results with no cast after them, and the order of tiles."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from orthotrain import custom_op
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


@custom_op("orthotrain_triton::weight_gradient")
def weight_gradient(grad: Tensor, x: Tensor, dtype: torch.dtype) -> Tensor:
    """The gradient of w in x wᵀ, in w's own `dtype`."""
    out = _empty_gradient(grad, x, dtype)
    multiply_into(out, as_rows(grad).T, as_rows(x))
    return out


@weight_gradient.register_fake
def _empty_gradient(grad: Tensor, x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.new_empty((grad.shape[-1], x.shape[-1]), dtype=dtype)


@custom_op("orthotrain_triton::scaled")
def scaled(x: Tensor, factor: Tensor, dtype: torch.dtype) -> Tensor:
    """x · factor in `dtype`, in one pass over a dense x."""
    out, grid = _empty_scaled(x, factor, dtype), (triton.cdiv(x.numel(), SCALED_BLOCK),)
    launch(_scale_kernel, grid, x, x.contiguous(), factor, out, x.numel(), SCALED_BLOCK)
    return out


@scaled.register_fake
def _empty_scaled(x: Tensor, factor: Tensor, dtype: torch.dtype) -> Tensor:
    return x.new_empty(x.shape, dtype=dtype)


@triton.jit
def _scale_kernel(
    x: tl.tensor, factor: tl.tensor, out: tl.tensor, size: tl.tensor, BLOCK: tl.constexpr
) -> None:
    at = from_the_end().to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, tl.load(x + at, at < size) * tl.load(factor), at < size)


@triton.jit
def place(tile: tl.tensor, down: tl.tensor, across: tl.tensor, band: tl.tensor) -> tl.tuple:
    """A tile's row and column. Tiles go down `band` rows at a time, which stay in the L2 cache."""
    top = tile // (band * across) * band
    within, height = tile % (band * across), tl.minimum(down - top, band)
    return top + within % height, within // height
