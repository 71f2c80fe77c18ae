"""A product with a weight, in which its low-rank term is one more step of the same sum."""

import triton.experimental.gluon.language as gl
from torch import Tensor
from triton.experimental import gluon

from orthotrain_triton.hopper import products

BAND = gl.constexpr(8)  # see `place` in ../products.py


def multiply(out: Tensor, x: Tensor, base: Tensor, thin: Tensor, b: Tensor) -> None:
    """out = x baseᵀ + thin bᵀ. Both weights have dense rows, or both have dense columns."""
    base, b = (base[None], b[None]) if base.stride(1) == 1 else (base.T, b.T)
    products.multiply(_kernel, x, base, *products.operands(thin, b), products.in_parts(out))


@gluon.jit
def _kernel(
    x: gl.tensor,
    base: gl.tensor,
    SPREAD: gl.constexpr,
    thin: gl.tensor,
    b: gl.tensor,
    out: gl.tensor,
) -> None:
    products.start(((x, base), (thin, b)), x.shape[0], SPREAD, products.store_tiles, (out,), BAND)
