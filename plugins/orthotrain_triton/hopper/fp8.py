"""A product of FP8 matrices, with a result in bf16.

In FP8, tensor cores add with only about 14 bits and drop the rest, so that a sum of 8,192 positive
terms comes out 13% short. Here they sum at most 512 terms at a time, which loses 0.6%. Those
*runs* are added up in the held tile, which is free once the first run has stored its last part.

That tile is in bf16, so each run adds a rounding. Terms that cancel lose less that way than FP8's
operands do. Terms of one sign would lose more than the gates allow from a depth of about 16,384 on,
so deep products go to cuBLAS.
"""

import triton.experimental.gluon.language as gl
from torch import Tensor
from triton.experimental import gluon

from orthotrain_triton.hopper import products
from orthotrain_triton.hopper.products import COLUMNS, QUARTERS, ROWS, Group

LAYOUT = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, COLUMNS.value, 32]))
BAND = gl.constexpr(8)  # see `place` in ../products.py


def multiply(out: Tensor, a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor, run: int) -> None:
    """out = a bᵀ, in runs of 3 or 4 steps. The depth must be a whole number of those."""
    products.multiply(_kernel, a, b[None], products.in_parts(out), a_scale, b_scale, spread=run)


@gluon.jit
def _kernel(
    a: gl.tensor,
    b: gl.tensor,
    RUN: gl.constexpr,
    out: gl.tensor,
    a_scale: gl.tensor,
    b_scale: gl.tensor,
) -> None:
    products.start(((a, b),), a.shape[0], RUN, _work, (out, a_scale, b_scale), BAND)


@gluon.jit
def _work(group: Group, out: gl.tensor, a_scale: gl.tensor, b_scale: gl.tensor) -> None:
    outbox = products.outbox_for(out)
    scale = (gl.load(a_scale) * gl.load(b_scale)).to(gl.bfloat16)  # a power of two
    sums = gl.zeros([ROWS, COLUMNS], gl.float32, LAYOUT)
    held, spot = sums.to(gl.bfloat16), products.below_the_matrix(group)
    for turn in range(products.turns(group)):
        for part in gl.static_range(QUARTERS):
            sums = products.advance(group, sums, turn, part, QUARTERS)
            products.store_quarter(out, spot, products.quarter(held, part), outbox, part)
        spot = products.spot_of(group, turn)
        sums = products.after(group, sums, turn, gl.to_tensor(group.SPREAD - 1))
        held = sums.to(gl.bfloat16)
        for first in range(group.SPREAD, group.steps, group.SPREAD):
            sums = products.take_run(group, sums, turn, first)
            held += sums.to(gl.bfloat16)
        held *= scale
    for part in gl.static_range(QUARTERS):
        products.store_quarter(out, spot, products.quarter(held, part), outbox, part)
