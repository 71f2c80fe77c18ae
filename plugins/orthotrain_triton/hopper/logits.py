"""The product of loss.py in Gluon, which stores exp(logit - the target's logit)."""

import triton.experimental.gluon.language as gl
from torch import Tensor
from triton.experimental import gluon

from orthotrain_triton.hopper import LOG2_E, LOGITS_BAND, products
from orthotrain_triton.hopper.products import COLUMNS, LAYOUT, PART_COLUMNS, ROWS, Group, Spot

PARTS = gl.constexpr(4)


def fill_powers(
    out: Tensor,
    sums: Tensor,
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    chosen: Tensor,
    vocabulary: int,
) -> None:
    """The arguments are those of `_product_kernel` there."""
    others = products.in_parts(out), targets, chosen, sums, vocabulary
    products.multiply(_kernel, hidden, weight[None], *others)


@gluon.jit
def _kernel(
    hidden: gl.tensor,
    weight: gl.tensor,
    SPREAD: gl.constexpr,
    out: gl.tensor,
    targets: gl.tensor,
    chosen: gl.tensor,
    row_sums: gl.tensor,
    vocabulary: gl.tensor,
) -> None:
    given = out, targets, chosen, row_sums, hidden.shape[0], vocabulary
    products.start(hidden, weight, SPREAD, _work, given, LOGITS_BAND)


@gluon.jit
def _work(
    group: Group,
    out: gl.tensor,
    targets: gl.tensor,
    chosen: gl.tensor,
    row_sums: gl.tensor,
    tokens: gl.tensor,
    vocabulary: gl.tensor,
) -> None:
    """The held tile has the exponents to base 2, in fp16, which is 8 times as fine as bf16."""
    outbox = products.outbox_for(out)
    sums = gl.zeros([ROWS, COLUMNS], gl.float32, LAYOUT)
    held, spot = sums.to(gl.float16), products.below_the_matrix(group)
    rows = gl.arange(0, ROWS, gl.SliceLayout(1, products.quarter(held, 0).type.layout))
    target = gl.zeros_like(rows)  # its column within the held tile
    for turn in range(products.turns(group)):
        total = gl.zeros_like(rows, dtype=gl.float32)
        for part in gl.static_range(PARTS):
            sums = products.advance(group, sums, turn, part, PARTS)
            total += _finish(held, spot, target, outbox, out, part)
        _store_sums(row_sums, total, spot, tokens)

        spot = products.spot_of(group, turn)
        token, first_class = spot.row + rows, spot.tile_column * COLUMNS
        target = gl.load(targets + token, token < tokens, 0).to(gl.int32) - first_class
        shift = gl.load(chosen + token, token < tokens, 0.0) * LOG2_E
        sums = products.complete(group, sums, turn, PARTS)
        if vocabulary - first_class < COLUMNS:
            sums = gl.where(_counted_from(vocabulary - first_class, sums) < 0, sums, -float("inf"))
        shift = gl.convert_layout(shift, gl.SliceLayout(1, LAYOUT), True)
        held = (sums * LOG2_E - shift[:, None]).to(gl.float16)
    total = gl.zeros_like(rows, dtype=gl.float32)
    for part in gl.static_range(PARTS):
        total += _finish(held, spot, target, outbox, out, part)
    _store_sums(row_sums, total, spot, tokens)


@gluon.jit
def _finish(
    held: gl.tensor,
    spot: Spot,
    target: gl.tensor,
    outbox: gl.tensor,
    out: gl.tensor,
    PART: gl.constexpr,
) -> gl.tensor:
    """Store a part's powers, with zeros at the targets, and give each row's sum."""
    exponents = products.quarter(held, PART).to(gl.float32)
    is_other = _counted_from(target[:, None], exponents) != -PART * PART_COLUMNS
    powers = gl.where(is_other, gl.exp2(exponents), 0.0)
    at = spot.row, spot.tile_column * COLUMNS + PART * PART_COLUMNS
    products.store(out, at, powers, outbox, PART, PARTS)
    return gl.sum(powers, 1)


@gluon.jit
def _counted_from(origin: gl.tensor, tile: gl.tensor) -> gl.tensor:
    """The number of each of the tile's columns, less `origin`."""
    column = gl.arange(0, tile.shape[1], gl.SliceLayout(0, tile.type.layout))[None, :]
    # Bits 1 and 2 of a column's number depend on the thread. The rest are known at compile time,
    # so adding them last saves registers.
    return ((column & 6) - origin) + (column & ~6)


@gluon.jit
def _store_sums(row_sums: gl.tensor, total: gl.tensor, spot: Spot, tokens: gl.tensor) -> None:
    token = spot.row + gl.arange(0, ROWS, total.type.layout)
    gl.store(row_sums + spot.tile_column * tokens + token, total, token < tokens)
