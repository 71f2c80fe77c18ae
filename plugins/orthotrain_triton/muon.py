"""`ops.muon=fused`: a call's matrices have one shape, so each launch works on all of them.

Two of a Newton-Schulz iteration's three products are symmetric, so a kernel computes one triangle
of each and mirrors it. cuBLAS computes the third. Where a matrix is long, every second iteration
is done on its small Gram matrix alone.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from orthotrain import Declined
from orthotrain_triton.launching import launch, multiprocessors
from orthotrain_triton.tensor_lists import (
    Tensors,
    addresses,
    copy_kind,
    dense,
    pointer_at,
    store_copy,
    table_of,
    written_densely,
)

BLOCK = 2048  # elements that a program of the elementwise kernels takes
LEAST_NORM = 1e-7
LEAST_PAIRED_SIDE = 512  # a shorter one's products take less time than one more launch
# The side of a tile, its depth, the warps and the stages. The large one fits in 99 KiB.
LARGE_TILE, SMALL_TILE, FP32_TILE = (128, 64, 4, 3), (64, 64, 4, 4), (64, 32, 4, 2)


@triton.jit
def _place(table: tl.tensor, elements: tl.tensor, BLOCK: tl.constexpr) -> tl.tuple:
    """A program's column of the table, its elements, and where its matrix starts in a stack."""
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    return table + tl.program_id(1), at, at < elements, tl.program_id(1).to(tl.int64) * elements


@triton.jit
def _direction_kernel(
    table: tl.tensor,  # (4, matrices): the weights, momenta, gradients and copies
    elements: tl.tensor,
    sums: tl.tensor,  # of the direction's squares: by program when measuring, and then by matrix
    stack: tl.tensor,
    divisor: tl.tensor,
    skip: tl.tensor,
    rate: tl.tensor,  # 1 - momentum
    lookahead: tl.tensor,  # the gradient's share of the direction
    least_norm: tl.tensor,
    MEASURES: tl.constexpr,  # the first pass only measures the direction, and changes nothing
    BLOCK: tl.constexpr,
) -> None:
    """Update the momenta, and write each matrix's direction into `stack` with a norm of 1."""
    column, at, inside, offset = _place(table, elements, BLOCK)
    count = tl.num_programs(1)
    momenta = pointer_at(column + count, tl.float32) + at
    gradient = tl.load(pointer_at(column + 2 * count, tl.float32) + at, inside, 0.0)
    gradient *= 1 / tl.load(divisor)
    mean = tl.load(momenta, inside, 0.0)
    mean += rate * (gradient - mean)
    direction = mean + lookahead * (gradient - mean)
    if MEASURES:
        own = tl.program_id(1) * tl.num_programs(0) + tl.program_id(0)
        tl.store(sums + own, tl.sum(direction * direction))
    else:
        norm = tl.maximum(tl.sqrt(tl.load(sums + tl.program_id(1))), least_norm)
        tl.store(stack + offset + at, direction * (1 / norm), inside)
        if not tl.load(skip):
            tl.store(momenta, mean, inside)


@triton.jit
def _symmetric_kernel(
    x: tl.tensor,  # (matrices, side, depth), or (matrices, depth, side) if TRANSPOSED
    y: tl.tensor,  # like x
    out: tl.tensor,  # (matrices, side, side)
    side: tl.tensor,
    depth: tl.tensor,
    a: tl.tensor,
    b: tl.tensor,
    c: tl.tensor,
    TRANSPOSED: tl.constexpr,
    POLYNOMIAL: tl.constexpr,  # x is symmetric, and the result is a + b x + c x xᵀ
    WHOLE_TILES: tl.constexpr,
    TILE: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Compute x yᵀ, which is symmetric. The programs take its lower triangle's tiles, by rows."""
    program, matrix = tl.program_id(0), tl.program_id(1).to(tl.int64)
    row = ((tl.sqrt(8.0 * program + 2) - 1) / 2).to(tl.int32)
    column = program - row * (row + 1) // 2
    i, j = row * TILE + tl.arange(0, TILE), column * TILE + tl.arange(0, TILE)
    k = tl.arange(0, DEPTH)
    x, y = x + matrix * side * depth, y + matrix * side * depth
    out += matrix * side * side
    if TRANSPOSED:
        left, right = x + i[:, None] + k[None, :] * side, y + j[None, :] + k[:, None] * side
        advance = DEPTH * side
    else:
        left, right = x + i[:, None] * depth + k[None, :], y + j[None, :] * depth + k[:, None]
        advance = DEPTH
    total = tl.zeros((TILE, TILE), tl.float32)
    for first in range(0, depth, DEPTH):
        if WHOLE_TILES:
            p, q = tl.load(left), tl.load(right)
        else:
            p = tl.load(left, (i[:, None] < side) & (first + k[None, :] < depth), 0.0)
            q = tl.load(right, (j[None, :] < side) & (first + k[:, None] < depth), 0.0)
        total = tl.dot(p, q, total, input_precision="ieee")
        left, right = left + advance, right + advance
    at, inside = i[:, None] * side + j[None, :], (i[:, None] < side) & (j[None, :] < side)
    if POLYNOMIAL:
        total = c * total + b * tl.load(x + at, inside, 0.0).to(tl.float32)
        total += tl.where(i[:, None] == j[None, :], a, 0.0)
    result = total.to(out.dtype.element_ty)
    tl.store(out + at, result, inside)
    if row != column:
        tl.store(out + j[:, None] * side + i[None, :], result.T, inside.T)


@triton.jit(do_not_specialize=["kind"])
def _weights_kernel(
    table: tl.tensor,
    elements: tl.tensor,
    stack: tl.tensor,
    kind: tl.tensor,
    lr: tl.tensor,
    skip: tl.tensor,
    weight_decay: tl.tensor,
    scale: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Decay the weights, move them along the orthogonalised `stack`, and write their copies."""
    if tl.load(skip):
        return
    column, at, inside, offset = _place(table, elements, BLOCK)
    weights = pointer_at(column, tl.float32) + at
    weight, direction = tl.load(weights, inside), tl.load(stack + offset + at, inside)
    weight -= tl.load(lr) * (weight_decay * weight + scale * direction.to(tl.float32))
    tl.store(weights, weight, inside)
    store_copy(column + 3 * tl.num_programs(1), kind, at, weight, inside)


def _symmetric(
    x: Tensor, y: Tensor, polynomial: tuple[float, ...] = (), *, transposed: bool = False
) -> Tensor:
    """x yᵀ for the matrices of contiguous stacks, or xᵀ y if `transposed`. It must be symmetric.

    Given a polynomial (a, b, c), y is x, which is symmetric, and the result is a + b x + c x².
    """
    count, side, depth = x.mT.shape if transposed else x.shape

    def programs(tile: int) -> int:
        tiles: int = triton.cdiv(side, tile)
        return tiles * (tiles + 1) // 2

    fills_the_card = count * programs(LARGE_TILE[0]) >= multiprocessors(x.device)
    tile, steps, warps, stages = LARGE_TILE if fills_the_card else SMALL_TILE
    if x.dtype == torch.float32:
        tile, steps, warps, stages = FP32_TILE
    out = x.new_empty(count, side, side)
    launch(
        _symmetric_kernel,
        (programs(tile), count),
        x,
        *(x, y, out, side, depth, *map(float, polynomial or (0, 0, 0))),
        *(transposed, bool(polynomial), side % tile == 0 and depth % steps == 0, tile, steps),
        num_warps=warps,
        num_stages=stages,
    )
    return out


def _newton_schulz(x: Tensor, iterations: int, coefficients: tuple[float, ...]) -> Tensor:
    """An iteration takes x to p x, where p is a polynomial in x's Gram matrix g.

    So the next one's Gram matrix is p g p, and x needn't be written between the two. In pairs that
    is as precise as one at a time. In threes, it can have several times the error.
    """
    short, long = sorted(x.shape[1:])
    tall, size = x.shape[1] > short, 2 if long >= 2 * short >= 2 * LEAST_PAIRED_SIDE else 1
    for left in range(iterations, 0, -size):
        gram = _symmetric(x, x, transposed=tall)
        factor = _symmetric(gram, gram, coefficients)
        if min(size, left) == 2:
            gram = _symmetric(_symmetric(factor, gram), factor)
            factor = _symmetric(_symmetric(gram, gram, coefficients), factor)
        x = x @ factor if tall else factor @ x
    return x


def muon(
    weights: Tensors,
    gradients: Tensors,
    momenta: Tensors,
    copies: Tensors = (),
    *,
    lr: Tensor,
    divisor: Tensor,
    skip: Tensor,
    dtype: torch.dtype,
    momentum: float,
    nesterov: bool,
    weight_decay: float,
    scale: float,
    iterations: int,
    coefficients: tuple[float, float, float],
) -> None:
    count, (rows, columns) = len(weights), weights[0].shape
    if rows * columns >= 2**31:
        raise Declined(f"ops.muon=fused takes fewer than 2**31 elements, not {rows} x {columns}.")
    grid = (triton.cdiv(rows * columns, BLOCK), count)
    with written_densely(weights, momenta, copies) as (weights, momenta, copies):
        lists = weights, momenta, dense(gradients), copies
        table = table_of(*(addresses(tensors, count) for tensors in lists), beside=lr)
        x = lr.new_empty((count, rows, columns), dtype=dtype)

        def direction(sums: Tensor, *, measures: bool) -> Tensor:
            shares = 1.0 - momentum, (1.0 - momentum) * nesterov
            arguments = table, rows * columns, sums, x, divisor, skip, *shares, LEAST_NORM
            launch(_direction_kernel, grid, x, *arguments, measures, BLOCK)
            return sums

        squares = direction(lr.new_empty(grid[::-1]), measures=True).sum(1)
        direction(squares, measures=False)
        x = _newton_schulz(x, iterations, coefficients)
        launch(
            _weights_kernel,
            grid,
            x,
            *(table, rows * columns, x, copy_kind(copies), lr, skip),
            *(float(weight_decay), float(scale), BLOCK),
        )
