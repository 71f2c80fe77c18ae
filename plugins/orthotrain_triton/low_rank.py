"""The kernels for a weight's low-rank term. Their time is that of the memory that they pass over.

`spans` is flat here: the first row of a term in the weight, then the row past its last, and so on.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from orthotrain import custom_op
from orthotrain_triton.launching import (
    cdiv,
    launch,
    multiprocessors,
    next_power_of_2,
    shared_memory,
)

TOKENS, TILE_BYTES, MAX_RANK = 64, 32768, 32  # of one step of a program
WARPS, STAGES = 8, 4
SUMMED, SHARES = 256, 8  # the results that a program adds up, and their shares in one load


@triton.jit
def _spread_kernel(
    b: tl.tensor,
    out: tl.tensor,
    spans: tl.tuple,
    scale: tl.tensor,
    rows: tl.tensor,
    RANK: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    WIDTH: tl.constexpr = RANK * len(spans) // 2
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    row, column, values, before = at // WIDTH, at % WIDTH, tl.zeros((BLOCK,), tl.float32), 0
    for term in tl.static_range(len(spans) // 2):
        start, stop = spans[2 * term], spans[2 * term + 1]
        inside = (column // RANK == term) & (row >= start) & (row < stop)
        values += tl.load(b + (before + row - start) * RANK + column % RANK, inside, 0.0)
        before += stop - start
    tl.store(out + at, values * scale, row < rows)


@custom_op("orthotrain_triton::spread")
def spread(b: Tensor, rows: int, spans: list[int], scale: float, dtype: torch.dtype) -> Tensor:
    """scale · b with each term in its own rows and columns, and zeros elsewhere."""
    out = _empty_spread(b, rows, spans, scale, dtype)
    arguments = b.contiguous(), out, tuple(spans), scale, rows, b.shape[1], 1024
    launch(_spread_kernel, (cdiv(out.numel(), 1024),), b, *arguments)
    return out


@spread.register_fake
def _empty_spread(
    b: Tensor, rows: int, spans: list[int], scale: float, dtype: torch.dtype
) -> Tensor:
    return b.new_empty((rows, b.shape[1] * len(spans) // 2), dtype=dtype)


@triton.jit
def _term_of(block: tl.tensor, spans: tl.tuple, COLUMNS: tl.constexpr) -> tl.tuple:
    """A block's term, its first column, its term's end, and how far up its rows of b lie."""
    term, first, end, gap = block * 0, block * 0, block * 0, block * 0
    blocks, covered = 0, 0
    for other in tl.static_range(len(spans) // 2):
        start, stop, reached = spans[2 * other], spans[2 * other + 1], block >= blocks
        term, end = tl.where(reached, other, term), tl.where(reached, stop, end)
        first = tl.where(reached, start + (block - blocks) * COLUMNS, first)
        gap = tl.where(reached, start - covered, gap)
        blocks, covered = blocks + (stop - start + COLUMNS - 1) // COLUMNS, covered + stop - start
    return term, first, end, gap


@triton.jit(do_not_specialize=["tokens"])
def _shares_kernel(
    dy: tl.tensor,  # (tokens, rows)
    thin: tl.tensor,  # (tokens, terms · RANK)
    b: tl.tensor,  # (rows, terms · RANK), as `spread` gives it
    thin_shares: tl.tensor,  # (blocks, tokens, RANK)
    b_shares: tl.tensor,  # (splits, covered, RANK)
    spans: tl.tuple,
    tokens: tl.tensor,
    rows: tl.tensor,
    covered: tl.tensor,  # the rows that have a term
    RANK: tl.constexpr,
    RANKS: tl.constexpr,
    TOKENS: tl.constexpr,
    COLUMNS: tl.constexpr,
    ALIGNMENT: tl.constexpr,  # divides every span's ends
) -> None:
    """A program takes a block of dy's columns through some of the tokens, from the last."""
    WIDTH: tl.constexpr = RANK * len(spans) // 2
    block, split = tl.program_id(0), tl.program_id(1)
    term, first, end, gap = _term_of(block, spans, COLUMNS)
    first, end = first // ALIGNMENT * ALIGNMENT, end // ALIGNMENT * ALIGNMENT  # for wide loads
    column, rank = first + tl.arange(0, COLUMNS), tl.program_id(2) * RANKS + tl.arange(0, RANKS)
    in_b = (column < end)[:, None] & (rank < RANK)[None, :]
    mine = tl.load(b + column[:, None] * WIDTH + term * RANK + rank[None, :], in_b, 0.0)
    d_b, tiles = tl.zeros((COLUMNS, RANKS), tl.float32), tl.cdiv(tokens, TOKENS)
    for tile in range(split, tiles, tl.num_programs(1)):
        token = (tiles - 1 - tile).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)[:, None]
        in_thin = (token < tokens) & (rank < RANK)[None, :]
        grad = tl.load(dy + token * rows + column, (token < tokens) & (column < end), 0.0)
        values = tl.load(thin + token * WIDTH + term * RANK + rank, in_thin, 0.0)
        d_thin = tl.dot(grad, mine, input_precision="ieee")
        d_b = tl.dot(grad.T, values, d_b, input_precision="ieee")
        tl.store(thin_shares + (block.to(tl.int64) * tokens + token) * RANK + rank, d_thin, in_thin)
    tl.store(b_shares + (split * covered + column - gap)[:, None] * RANK + rank, d_b, in_b)


@triton.jit
def _total(
    shares: tl.tensor, count: tl.tensor, size: tl.tensor, at: tl.tensor, SHARES: tl.constexpr
) -> tl.tensor:
    totals = tl.zeros((SHARES, at.shape[0]), tl.float32)
    for first in range(0, count, SHARES):
        share = (first + tl.arange(0, SHARES)[:, None]).to(tl.int64)
        totals += tl.load(shares + share * size + at, (share < count) & (at < size), 0.0)
    return tl.sum(totals, 0)


@triton.jit(do_not_specialize=["tokens", "splits"])
def _totals_kernel(
    thin_shares: tl.tensor,
    b_shares: tl.tensor,
    d_thin: tl.tensor,
    d_b: tl.tensor,
    spans: tl.tuple,
    scale: tl.tensor,
    tokens: tl.tensor,
    covered: tl.tensor,
    splits: tl.tensor,
    RANK: tl.constexpr,
    COLUMNS: tl.constexpr,
    SUMMED: tl.constexpr,
    SHARES: tl.constexpr,
) -> None:
    """Add up the shares in a fixed order. The grid's second axis is b, and then each term."""
    at = tl.program_id(0).to(tl.int64) * SUMMED + tl.arange(0, SUMMED)
    if tl.program_id(1) == 0 and tl.program_id(0) * SUMMED < covered * RANK:
        total = _total(b_shares, splits, covered * RANK, at, SHARES)
        tl.store(d_b + at, total * scale, at < covered * RANK)
    size = tokens.to(tl.int64) * RANK
    for term in tl.static_range(len(spans) // 2):
        blocks = (spans[2 * term + 1] - spans[2 * term] + COLUMNS - 1) // COLUMNS
        if tl.program_id(1) == term + 1:
            place = at // RANK * (RANK * len(spans) // 2) + term * RANK + at % RANK
            tl.store(d_thin + place, _total(thin_shares, blocks, size, at, SHARES), at < size)
        thin_shares += blocks * size


@custom_op("orthotrain_triton::thin_gradients")
def thin_gradients(
    dy: Tensor, thin: Tensor, b: Tensor, spans: list[int], scale: float
) -> tuple[Tensor, Tensor]:
    """In y = thin bᵀ, the gradient of `thin`, and in fp32 that of the b that `spread` was given.

    Both come from one pass over dy.
    """
    d_thin, d_b = _empty_gradients(dy, thin, b, spans)
    tokens, (covered, rank) = thin.shape[:-1].numel(), d_b.shape
    is_roomy = shared_memory(dy.device) > 200 * 1024 and dy.itemsize == 2
    columns = TILE_BYTES // TOKENS // dy.itemsize // (1 if is_roomy else 2)
    blocks = sum(cdiv(spans[i + 1] - spans[i], columns) for i in range(0, len(spans), 2))
    splits = max(1, min(multiprocessors(dy.device) // blocks, cdiv(tokens, TOKENS)))
    shares = d_b.new_empty((blocks, tokens, rank)), d_b.new_empty((splits, covered, rank))
    ranks = min(MAX_RANK, max(16, next_power_of_2(rank)))
    alignment = 1 if any(end % 8 for end in spans) else 8
    launch(
        _shares_kernel,
        (blocks, splits, cdiv(rank, ranks)),
        dy,
        *(dy.contiguous(), thin.contiguous(), b.contiguous(), *shares, tuple(spans)),
        *(tokens, len(b), covered, rank, ranks, TOKENS, columns, alignment),
        num_warps=WARPS,
        num_stages=STAGES if is_roomy else STAGES - 1,
    )
    launch(
        _totals_kernel,
        (cdiv(max(tokens, covered) * rank, SUMMED), 1 + len(spans) // 2),
        dy,
        *(*shares, d_thin, d_b, tuple(spans), scale, tokens, covered, splits),
        *(rank, columns, SUMMED, SHARES),
        num_warps=2,
    )
    return d_thin, d_b


@thin_gradients.register_fake
def _empty_gradients(
    dy: Tensor, thin: Tensor, b: Tensor, spans: list[int], *_: float
) -> tuple[Tensor, Tensor]:
    shape = sum(spans[1::2]) - sum(spans[::2]), 2 * b.shape[1] // len(spans)
    return thin.new_empty(thin.shape), b.new_empty(shape, dtype=torch.float32)
