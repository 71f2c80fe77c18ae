"""The product of loss.py in Gluon, which stores exp(logit - the target's logit), or the logit."""

import triton.experimental.gluon.language as gl
from torch import Tensor
from triton.experimental import gluon

from orthotrain_triton.hopper import LOG2_E, LOGITS_BAND, products
from orthotrain_triton.hopper.products import (
    COLUMNS,
    LAYOUT,
    PART_COLUMNS,
    QUARTERS,
    ROWS,
    Group,
    Spot,
)

PIECES = gl.constexpr(8)  # of a tile, whose powers are taken one between two steps


def multiply(
    out: Tensor,
    hidden: Tensor,
    weight: Tensor,
    count: Tensor,
    vocabulary: int,
    *for_powers: Tensor | float | None,
) -> None:
    """The arguments are those of `_multiply` in loss.py."""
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
    cap: gl.tensor,
    vocabulary: gl.tensor,
) -> None:
    pairs, rows = ((hidden, weight),), gl.load(count)
    if chosen is None:
        products.start(pairs, rows, SPREAD, products.store_tiles, (out, vocabulary), LOGITS_BAND)
    else:
        given = out, targets, chosen, row_sums, hidden.shape[0], vocabulary
        if cap is None:
            products.start(pairs, rows, SPREAD, _store_powers, given, LOGITS_BAND)
        else:
            products.start(pairs, rows, SPREAD, _store_powers, given + (cap,), LOGITS_BAND)  # noqa: RUF005


@gluon.jit
def _store_powers(
    group: Group,
    out: gl.tensor,
    targets: gl.tensor,
    chosen: gl.tensor,
    row_sums: gl.tensor,
    tokens: gl.tensor,
    vocabulary: gl.tensor,
    cap: gl.tensor = None,
) -> None:
    """The held tile has exponents to base 2, in fp16, which is 8 times as fine as bf16.

    Under a cap it has logit / cap.
    """
    outbox = products.outbox_for(out)
    sums = gl.zeros([ROWS, COLUMNS], gl.float32, LAYOUT)
    held, spot = sums.to(gl.float16), products.below_the_matrix(group)
    rows = gl.arange(0, ROWS, gl.SliceLayout(1, _piece(held, 0).type.layout))
    # The target's column within the held tile, and its logit to base 2.
    target, shift = gl.zeros_like(rows), gl.zeros_like(rows, dtype=gl.float32)
    for turn in range(products.turns(group)):
        total = _first_total(spot, shift, vocabulary, cap)
        for part in gl.static_range(QUARTERS):
            sums = products.advance(group, sums, turn, 2 * part, PIECES)
            left, total = _powers(held, total, target, shift, cap, 2 * part)
            sums = products.advance(group, sums, turn, 2 * part + 1, PIECES)
            right, total = _powers(held, total, target, shift, cap, 2 * part + 1)
            products.store_quarter(out, spot, _side_by_side(left, right), outbox, part)
        _store_sums(row_sums, total, spot, tokens)

        spot = products.spot_of(group, turn)
        token, first_class = spot.row + rows, spot.tile_column * COLUMNS
        target = gl.load(targets + token, token < tokens, 0).to(gl.int32) - first_class
        shift = gl.load(chosen + token, token < tokens, 0.0) * LOG2_E
        sums = products.complete(group, sums, turn, PIECES)
        sums = products.without_padding(sums, vocabulary - first_class)
        if cap is None:
            by_row = gl.convert_layout(shift, gl.SliceLayout(1, LAYOUT), True)
            held = (sums * LOG2_E - by_row[:, None]).to(gl.float16)
        else:
            held = (sums * (1 / cap)).to(gl.float16)
    total = _first_total(spot, shift, vocabulary, cap)
    for part in gl.static_range(QUARTERS):
        left, total = _powers(held, total, target, shift, cap, 2 * part)
        right, total = _powers(held, total, target, shift, cap, 2 * part + 1)
        products.store_quarter(out, spot, _side_by_side(left, right), outbox, part)
    _store_sums(row_sums, total, spot, tokens)


@gluon.jit
def _first_total(spot: Spot, shift: gl.tensor, vocabulary: gl.tensor, cap: gl.tensor) -> gl.tensor:
    """Minus what padding will add to a row's sum, once a cap has raised its logits to -cap.

    No real logit is lower than that, so the difference loses no precision.
    """
    total = gl.zeros_like(shift)
    if cap is not None:
        padding = gl.maximum((spot.tile_column + 1) * COLUMNS - vocabulary, 0)
        total -= padding * gl.exp2(-cap * LOG2_E - shift)
    return total


@gluon.jit
def _piece(tile: gl.tensor, WHICH: gl.constexpr) -> gl.tensor:
    """Half of a quarter."""
    return products.halves(products.quarter(tile, WHICH // 2))[WHICH % 2]


@gluon.jit
def _side_by_side(left: gl.tensor, right: gl.tensor) -> gl.tensor:
    return gl.join(left, right).permute([0, 2, 1]).reshape([ROWS, PART_COLUMNS])


@gluon.jit
def _powers(
    held: gl.tensor,
    total: gl.tensor,
    target: gl.tensor,
    shift: gl.tensor,
    cap: gl.tensor,
    PIECE: gl.constexpr,
) -> gl.tuple:
    """A piece's powers times the cap's slope, with zeros at the targets, and the rows' new sums."""
    FIRST: gl.constexpr = PIECE * COLUMNS // PIECES
    exponents = _piece(held, PIECE).to(gl.float32)
    is_other = products.counted_from(target[:, None], exponents) != -FIRST
    if cap is not None:
        tanh = _tanh(exponents)
        exponents = tanh * (cap * LOG2_E) - shift[:, None]
    powers = gl.where(is_other, gl.exp2(exponents), 0.0)
    total += gl.sum(powers, 1)
    if cap is not None:
        powers *= 1 - tanh * tanh
    return powers.to(gl.bfloat16), total


@gluon.jit
def _tanh(x: gl.tensor) -> gl.tensor:
    """The card's own, whose relative error is about 1e-5: far less than that of the held tile."""
    return gl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=r,r", [x], gl.float32, True, 1)


@gluon.jit
def _store_sums(row_sums: gl.tensor, total: gl.tensor, spot: Spot, tokens: gl.tensor) -> None:
    token = spot.row + gl.arange(0, ROWS, total.type.layout)
    gl.store(row_sums + spot.tile_column * tokens + token, total, token < tokens)
