"""Adds up the programs' shares of the norms' gradients, always in the same order."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from orthotrain import custom_op, take_gradient
from orthotrain_triton.launching import cdiv, launch

COLUMNS = 8  # of each program


def vector_gradients(shares: Tensor, leaves: Sequence[Tensor | None]) -> Sequence[Tensor]:
    """Each vector's fp32 gradient, added to its leaf's sum so far if there is one.

    `shares` is dense, as (programs, vectors, width).
    """
    taken = [take_gradient(leaf) for leaf in leaves]
    if all(total is None for total in taken):
        sums: Tensor = _sum(shares)
        return sums.unbind()
    totals = tuple(shares.new_zeros(shares.shape[2]) if x is None else x for x in taken)
    _sum_into(totals, shares, add=True)
    return totals


@custom_op("orthotrain_triton::sum_shares")
def _sum(shares: Tensor) -> Tensor:
    sums = _empty_sums(shares)
    _sum_into(sums.unbind(), shares, add=False)
    return sums


@_sum.register_fake
def _empty_sums(shares: Tensor) -> Tensor:
    return shares.new_empty(shares.shape[1:], dtype=torch.float32)


def _sum_into(sums: tuple[Tensor, ...], shares: Tensor, *, add: bool) -> None:
    rows, vectors, width = shares.shape
    grid, at_once = (cdiv(width, COLUMNS), vectors), 2048 if rows > 2048 else 512
    launch(_kernel, grid, shares, shares, sums, rows, width, add, at_once, COLUMNS, num_warps=8)


@triton.jit(do_not_specialize=["rows"])
def _kernel(
    shares: tl.tensor,
    sums: tl.tuple,
    rows: tl.tensor,
    width: tl.tensor,
    ADD: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Sum a few long columns, for which `torch.sum` takes several times as long."""
    column, mine = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS), tl.program_id(1)
    totals = tl.zeros((ROWS, COLUMNS), tl.float32)
    for first in range(0, rows, ROWS):
        row = first + tl.arange(0, ROWS)[:, None]
        at = (row * len(sums) + mine) * width + column
        totals += tl.load(shares + at, (row < rows) & (column < width), 0.0)
    for vector in tl.static_range(len(sums)):
        if vector == mine:
            before = tl.load(sums[vector] + column, column < width) if ADD else 0.0
            tl.store(sums[vector] + column, before + tl.sum(totals, 0), column < width)
