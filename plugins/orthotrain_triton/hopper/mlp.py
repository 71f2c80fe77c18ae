"""The gate and up projection, with the activation applied to its tiles."""

import triton.experimental.gluon.language as gl
from torch import Tensor
from triton.experimental import gluon

from orthotrain_triton.activations import curve
from orthotrain_triton.hopper import products
from orthotrain_triton.hopper.products import COLUMNS, LAYOUT, PART_COLUMNS, ROWS, Group, Spot
from orthotrain_triton.products import as_rows

PARTS = gl.constexpr(6)  # gate, up and the activation, for each half of a tile's hidden units
BAND = gl.constexpr(8)  # see `place` in ../products.py


def project_and_activate(
    x: Tensor, gate_up: Tensor, thin: Tensor | None, b: Tensor | None, activation: str
) -> tuple[Tensor, Tensor]:
    """x gate_upᵀ + thin bᵀ, and the gated activation of that."""
    projected, hidden = (x.new_empty(*x.shape[:-1], len(gate_up) // n) for n in (1, 2))
    outputs = map(products.in_parts, (*as_rows(projected).chunk(2, 1), as_rows(hidden)))
    term: tuple[object, object] = None, None
    if thin is not None and b is not None:
        term = products.operands(as_rows(thin), b.unflatten(0, (2, -1)))
    stacked = gate_up.unflatten(0, (2, -1))
    products.multiply(_kernel, as_rows(x), stacked, *term, *outputs, activation)
    return projected, hidden


@gluon.jit
def _kernel(
    x: gl.tensor,
    gate_up: gl.tensor,
    SPREAD: gl.constexpr,
    thin: gl.tensor,
    b: gl.tensor,
    gate: gl.tensor,
    up: gl.tensor,
    hidden: gl.tensor,
    ACTIVATION: gl.constexpr,
) -> None:
    pairs = ((x, gate_up),) if thin is None else ((x, gate_up), (thin, b))
    products.start(pairs, x.shape[0], SPREAD, _work, ((gate, up, hidden), ACTIVATION), BAND)


@gluon.jit
def _work(group: Group, outputs: gl.tuple, ACTIVATION: gl.constexpr) -> None:
    outbox = products.outbox_for(outputs[0])
    sums = gl.zeros([ROWS, COLUMNS], gl.float32, LAYOUT)
    held, spot = sums.to(outbox.dtype), products.below_the_matrix(group)
    for turn in range(products.turns(group)):
        for part in gl.static_range(PARTS):
            sums = products.advance(group, sums, turn, part, PARTS)
            _finish(held, spot, outbox, outputs, ACTIVATION, part)
        spot = products.spot_of(group, turn)
        sums = products.complete(group, sums, turn, PARTS)
        held = sums.to(outbox.dtype)
    for part in gl.static_range(PARTS):
        _finish(held, spot, outbox, outputs, ACTIVATION, part)


@gluon.jit
def _finish(
    held: gl.tensor,  # the gate's columns, and then up's
    spot: Spot,
    outbox: gl.tensor,
    outputs: gl.tuple,
    ACTIVATION: gl.constexpr,
    PART: gl.constexpr,
) -> None:
    gate, up = products.quarter(held, PART // 3), products.quarter(held, 2 + PART // 3)
    if PART % 3 == 2:
        value = curve(gate.to(gl.float32), ACTIVATION)[0] * up.to(gl.float32)
    else:
        value = (gate, up)[PART % 3]
    at = spot.row, (2 * spot.tile_column + PART // 3) * PART_COLUMNS
    products.store(outputs[PART % 3], at, value, outbox, PART, PARTS)
