"""The product of loss.py in Gluon, which stores exp(logit - the target's logit), or the logit."""

import triton.experimental.gluon.language as gl
from torch import Tensor
from triton.experimental import gluon

from orthotrain_triton.hopper import LOG2_E, LOGITS_BAND, products
from orthotrain_triton.hopper.products import COLUMNS, LAYOUT, PART_COLUMNS, ROWS, Group, Spot

PARTS = products.QUARTERS


def multiply(
    out: Tensor,
    hidden: Tensor,
    weight: Tensor,
    count: Tensor,
    vocabulary: int,
    *for_powers: Tensor | None,
) -> None:
    """The arguments are those of `_multiply` there."""
    others = products.in_parts(out), count, *for_powers, vocabulary
    products.multiply(_kernel, hidden, weight[None], *others)


@gluon.jit(do_not_specialize=["count"])
def _kernel(
    hidden: gl.tensor,
    weight: gl.tensor,
    SPREAD: gl.constexpr,
    out: gl.tensor,
    count: gl.tensor,
    targets: gl.tensor,
    chosen: gl.tensor,
    row_sums: gl.tensor,
    vocabulary: gl.tensor,
) -> None:
    pairs, rows = ((hidden, weight),), gl.load(count)
    if chosen is None:
        products.start(pairs, rows, SPREAD, products.store_tiles, (out, vocabulary), LOGITS_BAND)
    else:
        given = out, targets, chosen, row_sums, hidden.shape[0], vocabulary
        products.start(pairs, rows, SPREAD, _store_powers, given, LOGITS_BAND)


@gluon.jit
def _store_powers(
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
        sums = products.without_padding(sums, vocabulary - first_class)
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
    is_other = products.counted_from(target[:, None], exponents) != -PART * PART_COLUMNS
    powers = gl.where(is_other, gl.exp2(exponents), 0.0)
    products.store_quarter(out, spot, powers, outbox, PART)
    return gl.sum(powers, 1)


@gluon.jit
def _store_sums(row_sums: gl.tensor, total: gl.tensor, spot: Spot, tokens: gl.tensor) -> None:
    token = spot.row + gl.arange(0, ROWS, total.type.layout)
    gl.store(row_sums + spot.tile_column * tokens + token, total, token < tokens)
