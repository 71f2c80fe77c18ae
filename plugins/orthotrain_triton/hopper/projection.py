"""A product with a weight, in which any low-rank term is one more step of the same sum."""

import triton.experimental.gluon.language as gl
from torch import Tensor
from triton.experimental import gluon

from orthotrain_triton.hopper import products

BAND = gl.constexpr(8)  # see `place` in ../products.py


def multiply(out: Tensor, x: Tensor, base: Tensor, thin: Tensor | None, b: Tensor | None) -> None:
    """out = x baseᵀ + thin bᵀ. Both weights have dense rows, or both have dense columns."""

    def laid_out(weight: Tensor) -> Tensor:
        return weight[None] if base.stride(1) == 1 else weight.T

    term = (None, None) if thin is None or b is None else products.operands(thin, laid_out(b))
    products.multiply(_kernel, x, laid_out(base), *term, products.in_parts(out))


@gluon.jit
def _kernel(
    x: gl.tensor,
    base: gl.tensor,
    SPREAD: gl.constexpr,
    thin: gl.tensor,
    b: gl.tensor,
    out: gl.tensor,
) -> None:
    pairs = ((x, base),) if thin is None else ((x, base), (thin, b))
    products.start(pairs, x.shape[0], SPREAD, products.store_tiles, (out,), BAND)
