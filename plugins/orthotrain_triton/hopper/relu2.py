"""The MLP's two products that end in its hidden layer, with ReLU² applied to their tiles.

Forward stores only the activation, since the slope is twice its root. The square needs fp32's
range for that, which bf16 has and fp16 lacks.
"""

import triton.experimental.gluon.language as gl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from orthotrain_triton.activations import curve
from orthotrain_triton.hopper import products
from orthotrain_triton.hopper.products import COLUMNS, LAYOUT, QUARTERS, ROWS, Group, Spot
from orthotrain_triton.hopper.releases import async_load, async_store, barrier
from orthotrain_triton.products import as_rows

BAND = gl.constexpr(8)  # see `place` in ../products.py


def forward(x: Tensor, up: Tensor) -> Tensor:
    """max(x upᵀ, 0)²."""
    hidden = x.new_empty(*x.shape[:-1], len(up))
    products.multiply(_forward_kernel, as_rows(x), up[None], products.in_parts(as_rows(hidden)))
    return hidden


def backward(dy: Tensor, down: Tensor, hidden: Tensor) -> Tensor:
    """The gradient of x upᵀ, given that of hidden downᵀ."""
    d_projected = hidden.new_empty(hidden.shape)
    matrices = (products.in_parts(as_rows(one)) for one in (hidden, d_projected))
    products.multiply(_backward_kernel, as_rows(dy), down, *matrices)
    return d_projected


@gluon.jit
def _forward_kernel(x: gl.tensor, up: gl.tensor, SPREAD: gl.constexpr, hidden: gl.tensor) -> None:
    products.start(((x, up),), x.shape[0], SPREAD, _store_squares, (hidden,), BAND)


@gluon.jit
def _store_squares(group: Group, hidden: gl.tensor) -> None:
    products.store_tiles(group, hidden, None, _squared)


@gluon.jit
def _squared(x: gl.tensor) -> gl.tensor:
    return curve(x.to(gl.float32), "relu2")[0]


@gluon.jit
def _backward_kernel(
    dy: gl.tensor, down: gl.tensor, SPREAD: gl.constexpr, hidden: gl.tensor, out: gl.tensor
) -> None:
    products.start(((dy, down),), dy.shape[0], SPREAD, _store_gradients, (hidden, out), BAND)


@gluon.jit
def _store_gradients(group: Group, hidden: gl.tensor, out: gl.tensor) -> None:
    """A part of `hidden` is fetched one part ahead, into the buffer that its result leaves by."""
    outbox, fetched = products.outbox_for(out), products.barriers(2, 1)
    barrier()
    sums = gl.zeros([ROWS, COLUMNS], gl.float32, LAYOUT)
    held, spot = sums.to(outbox.dtype), products.below_the_matrix(group)
    _fetch(hidden, spot, outbox, fetched, 0)
    for turn in range(products.turns(group)):
        coming = products.spot_of(group, turn)
        for part in gl.static_range(QUARTERS):
            sums = products.advance(group, sums, turn, part, QUARTERS)
            if part + 1 < QUARTERS:
                _fetch(hidden, spot, outbox, fetched, part + 1)
            else:
                _fetch(hidden, coming, outbox, fetched, 0)
            _finish(held, out, spot, outbox, fetched, part)
        sums = products.complete(group, sums, turn, QUARTERS)
        held, spot = sums.to(outbox.dtype), coming
    for part in gl.static_range(QUARTERS):
        if part + 1 < QUARTERS:
            _fetch(hidden, spot, outbox, fetched, part + 1)
        _finish(held, out, spot, outbox, fetched, part)


@gluon.jit
def _fetch(
    hidden: gl.tensor, spot: Spot, outbox: gl.tensor, fetched: gl.tensor, PART: gl.constexpr
) -> None:
    tma.store_wait(0)
    barrier()  # only the thread that started the stores has waited for them
    mbarrier.expect(fetched.index(PART % 2), hidden.block_type.nbytes)
    at = products.corner(spot, PART)
    async_load(hidden, at, fetched.index(PART % 2), outbox.index(PART % 2))


@gluon.jit
def _finish(
    held: gl.tensor,
    out: gl.tensor,
    spot: Spot,
    outbox: gl.tensor,
    fetched: gl.tensor,
    PART: gl.constexpr,
) -> None:
    d_hidden, buffer = products.quarter(held, PART), outbox.index(PART % 2)
    mbarrier.wait(fetched.index(PART % 2), PART // 2)
    root = gl.sqrt(buffer.load(d_hidden.type.layout).to(gl.float32))
    buffer.store((2 * root * d_hidden.to(gl.float32)).to(buffer.dtype))
    hopper.fence_async_shared()
    async_store(out, products.corner(spot, PART), buffer)
