"""Rounds a matrix to FP8, with one scale that is a power of two and with no state.

Such a scale changes no rounding except at the ends of the type's range, so it needn't be the best
one. Finding that would take a pass of its own. Instead a *sample* of the tiles gives a guess with
room to spare, and the pass that *writes* the matrix notes its true largest value. A last launch
*repairs* the matrix if that value didn't fit, and otherwise does nothing. So nothing saturates.

The matrix may be an activation's output or gradient, which is then never stored in 16 bits.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from orthotrain import custom_op
from orthotrain_triton import activations
from orthotrain_triton.launching import capability, cdiv, from_the_end, launch

# Of seven shapes that were timed on an H200, this was the fastest for the widest matrices.
ROWS, COLUMNS, WARPS = 64, 64, 4  # of a tile
SAMPLES, REPAIRERS = 256, 528  # the most programs of the first launch, and of the last
INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)  # it has no bf16
SAMPLE, WRITE, REPAIR = map(tl.constexpr, range(3))


class Format(NamedTuple):
    dtype: torch.dtype
    limit: int  # a scaled value is below 2 to this power
    spare: int  # the powers of two that a guess leaves above the sample


VALUES = Format(torch.float8_e4m3fn, 8, 2)
# Tokens' gradients differ in size by more than E4M3 can span.
GRADIENTS = Format(torch.float8_e5m2, 15, 6)


class Quantised(NamedTuple):
    """A matrix, divided by `scale`. A copy that wasn't wanted is empty.

    Tensor cores take FP8 only if it is dense along the sum, and backward sums along both axes.
    """

    plain: Tensor
    transposed: Tensor
    scale: Tensor  # NaN if a value isn't finite


@triton.jit
def _values(
    inputs: tl.tuple, tile: tl.tuple, ACTIVATION: tl.constexpr, BACKWARD: tl.constexpr
) -> tl.tuple:
    """The tile of each part of the matrix, and one of the activation's output."""
    if ACTIVATION is not None and BACKWARD:
        parts, hidden = activations.gradients(inputs, tile, ACTIVATION)
    elif ACTIVATION is not None:
        hidden = activations.output(inputs, tile, ACTIVATION)
        parts = (hidden,)
    else:
        hidden = activations.read(inputs[0], *tile)
        parts = (hidden,)
    return parts, hidden


@triton.jit
def _top(parts: tl.tuple, inside: tl.tensor) -> tl.tensor:
    """The largest magnitude as its bits, by which NaN is the largest of all."""
    bits = parts[0].to(tl.int32, bitcast=True) & 0x7FFFFFFF
    if len(parts) == 2:
        bits = tl.maximum(bits, parts[1].to(tl.int32, bitcast=True) & 0x7FFFFFFF)
    return tl.max(tl.where(inside, bits, 0))


@triton.jit
def _sampled(tops: tl.tensor, tiles: tl.tensor, SAMPLES: tl.constexpr) -> tl.tensor:
    sample = tl.arange(0, SAMPLES)
    return tl.max(tl.load(tops + sample, sample < tiles, 0))


@triton.jit
def _exponent(top: tl.tensor, LIMIT: tl.constexpr) -> tl.tensor:
    """Of the least scale that brings `top` below 2 ** LIMIT, and has an inverse in fp32."""
    return tl.maximum((top >> 23) - 126 - LIMIT, -126)


@triton.jit
def _power(exponent: tl.tensor) -> tl.tensor:
    return ((exponent + 127) << 23).to(tl.float32, bitcast=True)


@triton.jit
def _store(
    plain: tl.tensor,
    transposed: tl.tensor,
    parts: tl.tuple,
    factor: tl.tensor,
    tile: tl.tuple,
    rows: tl.tensor,
    width: tl.tensor,
) -> None:
    row, column, inside = tile
    for part in tl.static_range(len(parts)):
        values = parts[part]
        if not INTERPRETED:
            # So a weight rounds as it does when FSDP gathers it in bf16. Triton then also
            # transposes the tile in 16 bits: byte by byte, 3.6 gave NaN on an H200.
            values = values.to(tl.bfloat16).to(tl.float32)
        values *= factor
        if plain is not None:
            tl.store(plain + (row * len(parts) + part) * width + column, values, inside)
        if transposed is not None:
            tl.store(transposed + (part * width + column) * rows + row, values, inside)


@triton.jit
def _tile(
    number: tl.tensor, rows: tl.tensor, width: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> tl.tuple:
    across = tl.cdiv(width, COLUMNS).to(tl.int32)
    row = (number // across).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = (number % across).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    return row, column, (row < rows) & (column < width)


@triton.jit(do_not_specialize=["tiles"])
def _quantise_kernel(
    inputs: tl.tuple,
    plain: tl.tensor,  # None if it isn't wanted
    transposed: tl.tensor,
    again: tl.tensor,  # None, or where to write the activation's output, transposed
    again_scale: tl.tensor,
    scale: tl.tensor,
    tops: tl.tensor,  # each sample's, and then the whole matrix's
    rows: tl.tensor,
    width: tl.tensor,  # of one part
    tiles: tl.tensor,
    ACTIVATION: tl.constexpr,
    BACKWARD: tl.constexpr,
    LIMIT: tl.constexpr,
    SPARE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    SAMPLES: tl.constexpr,
    PASS: tl.constexpr,
    OVERLAPS: tl.constexpr,  # whether each launch may start before the last has ended
) -> None:
    program = tl.program_id(0)
    if PASS == SAMPLE:
        if OVERLAPS:
            gdc_launch_dependents()
        tile = _tile(program.to(tl.int64) * tiles // tl.num_programs(0), rows, width, ROWS, COLUMNS)
        tl.store(tops + program, _top(_values(inputs, tile, ACTIVATION, BACKWARD)[0], tile[2]))
        tl.store(tops + SAMPLES, 0, program == 0)
    elif PASS == WRITE:
        tile = _tile(from_the_end(), rows, width, ROWS, COLUMNS)
        parts, hidden = _values(inputs, tile, ACTIVATION, BACKWARD)
        if OVERLAPS:
            gdc_launch_dependents()
            gdc_wait()
        guess = _exponent(_sampled(tops, tiles, SAMPLES), LIMIT - SPARE)
        _store(plain, transposed, parts, _power(-guess), tile, rows, width)
        if again is not None:
            _store(None, again, (hidden,), 1 / tl.load(again_scale), tile, rows, width)
        tl.atomic_max(tops + SAMPLES, _top(parts, tile[2]), sem="relaxed")
    else:
        if OVERLAPS:
            gdc_wait()
        guess = _exponent(_sampled(tops, tiles, SAMPLES), LIMIT - SPARE)
        top = tl.load(tops + SAMPLES)
        needed = _exponent(top, LIMIT)
        final = tl.where(top < 0x7F800000, _power(tl.maximum(guess, needed)), float("nan"))
        tl.store(scale, final, program == 0)
        for number in range(program, tl.where(needed > guess, tiles, 0), tl.num_programs(0)):
            tile = _tile(number, rows, width, ROWS, COLUMNS)
            parts = _values(inputs, tile, ACTIVATION, BACKWARD)[0]
            _store(plain, transposed, parts, _power(-needed), tile, rows, width)


def empty(like: Tensor, shape: Sequence[int], kind: Format, wanted: Sequence[bool]) -> Quantised:
    plain = like.new_empty(shape if wanted[0] else 0, dtype=kind.dtype)
    transposed = like.new_empty(shape[::-1] if wanted[1] else 0, dtype=kind.dtype)
    return Quantised(plain, transposed, like.new_empty((), dtype=torch.float32))


def fill(
    out: Quantised,
    kind: Format,
    inputs: list[Tensor],
    activation: str | None = None,
    again: Quantised | None = None,
) -> None:
    """Write the one input, or an `activation`'s output, or its gradients and output `again`."""
    rows, width = inputs[0].shape
    tiles = cdiv(rows, ROWS) * cdiv(width, COLUMNS)
    tops = out.scale.new_empty(SAMPLES + 1, dtype=torch.int32)
    matrices, overlaps = tuple((x, *x.stride()) for x in inputs), (capability(tops) or 0) >= 90
    copies = tuple(copy if copy.ndim == 2 else None for copy in out[:2])
    for stage, most, outputs in (
        (SAMPLE, SAMPLES, (None, None, None, None)),
        (WRITE, tiles, (*copies, again and again.transposed, again and again.scale)),
        (REPAIR, REPAIRERS, (*copies, None, None)),
    ):
        launch(
            _quantise_kernel,
            (max(1, min(tiles, most)),),  # an empty matrix needs a scale too
            tops,
            *(matrices, *outputs, out.scale, tops, rows, width, tiles, activation),
            *(kind is GRADIENTS, kind.limit, kind.spare, ROWS, COLUMNS, SAMPLES, stage.value),
            OVERLAPS=overlaps,
            launch_pdl=overlaps and stage is not SAMPLE,
            num_warps=WARPS,
        )


Three = tuple[Tensor, Tensor, Tensor]  # a `Quantised`, as an operator returns it


@custom_op("orthotrain_triton::to_fp8")
def to_fp8(x: Tensor, is_gradient: bool, plain: bool, transposed: bool) -> Three:
    out = _empty_matrix(x, is_gradient, plain, transposed)
    fill(out, GRADIENTS if is_gradient else VALUES, [x.contiguous()])
    return out[:]


@to_fp8.register_fake
def _empty_matrix(x: Tensor, is_gradient: bool, *wanted: bool) -> Quantised:
    return empty(x, x.shape, GRADIENTS if is_gradient else VALUES, wanted)


@custom_op("orthotrain_triton::fp8_activation")
def activate(projected: Tensor, width: int, activation: str) -> Three:
    out = _empty_hidden(projected, width, activation)
    fill(out, VALUES, [*projected.split(width, 1)], activation)
    return out[:]


@activate.register_fake
def _empty_hidden(projected: Tensor, width: int, activation: str) -> Quantised:
    return empty(projected, (len(projected), width), VALUES, [True, False])


@custom_op("orthotrain_triton::fp8_activation_backward")
def differentiate(
    d_hidden: Tensor,
    projected: Tensor,
    activation: str,
    plain: bool,
    transposed: bool,
    scale: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The gradient of `projected`, and given forward's `scale`, its output again, transposed."""
    *out, hidden = _empty_gradients(d_hidden, projected, activation, plain, transposed, scale)
    inputs = [d_hidden, *projected.split(d_hidden.shape[1], 1)]
    again = None if scale is None else Quantised(hidden, hidden, scale)
    fill(Quantised(*out), GRADIENTS, inputs, activation, again)
    return out[0], out[1], out[2], hidden


@differentiate.register_fake
def _empty_gradients(
    d_hidden: Tensor, projected: Tensor, _: str, plain: bool, transposed: bool, scale: Tensor | None
) -> tuple[Tensor, ...]:
    hidden = empty(d_hidden, d_hidden.shape, VALUES, [False, scale is not None])
    return *empty(projected, projected.shape, GRADIENTS, [plain, transposed]), hidden.transposed
