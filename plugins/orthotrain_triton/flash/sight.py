"""Which keys a query sees, and which queries see a key. Both are always consecutive.

A causal mask and a window take a little arithmetic. Documents take a table, which two small kernels
fill at the start of each call, so that the host never reads the ids. The table is (batch, 2, 3,
tokens): for the queries and then for the keys, each token's `first` and `stop` on the other side,
and the order in which to take the tokens.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from orthotrain_triton.flash.tiles import PADDING, padded
from orthotrain_triton.launching import launch

OF_QUERIES, OF_KEYS = tl.constexpr(0), tl.constexpr(1)
SORTED_BLOCKS = 128  # blocks of PADDING tokens that are put in order together
_PADDING, _SEARCH = tl.constexpr(PADDING), tl.constexpr(1024)


class Sight(NamedTuple):
    """All that decides who sees whom. Without a window or documents, that field is None."""

    queries: Any
    keys: Any
    lead: Any  # query i sees no key after i + lead
    window: Any
    table: Any


@triton.jit
def span(SIDE: tl.constexpr, token: tl.tensor, sample: tl.tensor, sight: Sight) -> tl.tuple:
    """(first, stop) of the keys that a query sees, or of the queries that see a key."""
    if sight.table is not None:
        first = tl.load(_row(sight, sample, SIDE, 0) + token)
        stop = tl.load(_row(sight, sample, SIDE, 1) + token)
    else:
        first, stop = _span_without_documents(SIDE, token, sight)
    return first, stop


@triton.jit
def _span_without_documents(SIDE: tl.constexpr, token: tl.tensor, sight: Sight) -> tl.tuple:
    if SIDE == OF_QUERIES:
        first, stop = 0 * token, tl.maximum(0, tl.minimum(sight.keys, token + sight.lead + 1))
        if sight.window is not None:
            first = tl.maximum(0, token + sight.lead + 1 - sight.window)
    else:
        first, stop = tl.maximum(0, token - sight.lead), 0 * token + sight.queries
        if sight.window is not None:
            stop = tl.maximum(0, tl.minimum(stop, token - sight.lead + sight.window))
    return first, stop


@triton.jit
def tiles_seen(
    SIDE: tl.constexpr,
    start: tl.tensor,
    sample: tl.tensor,
    sight: Sight,
    OURS: tl.constexpr,
    THEIRS: tl.constexpr,
) -> tl.tuple:
    """The other side's tiles that the OURS tokens from `start` meet, as four rising token numbers.

    The tiles run from the first number to the last. Those between the middle two need no mask.
    """
    begin, by_all = span(SIDE, start, sample, sight)
    from_all, end = span(SIDE, start + OURS - 1, sample, sight)
    end = tl.cdiv(end, THEIRS) * THEIRS
    begin = tl.minimum(begin // THEIRS * THEIRS, end)
    whole_begin = tl.minimum(tl.cdiv(from_all, THEIRS) * THEIRS, end)
    return begin, whole_begin, tl.maximum(whole_begin, by_all // THEIRS * THEIRS), end


@triton.jit
def masked(
    x: tl.tensor,
    hidden: tl.constexpr,
    first: tl.tensor,
    stop: tl.tensor,
    start: tl.tensor,
    FIRST: tl.constexpr,
    STOP: tl.constexpr,
) -> tl.tensor:
    """A tile whose columns count from `start`, with `hidden` outside each row's span.

    FIRST and STOP say which ends of the span can hide anything.
    """
    column = tl.arange(0, x.shape[1])[None, :]
    if FIRST and STOP:
        seen = (column >= (first - start)[:, None]) & (column < (stop - start)[:, None])
    elif FIRST:
        seen = column >= (first - start)[:, None]
    else:
        seen = column < (stop - start)[:, None]
    return tl.where(seen, x, hidden)


@triton.jit
def tokens_of(
    SIDE: tl.constexpr,
    task: tl.tensor,
    tasks: tl.tensor,
    heads: tl.tensor,
    band: tl.tensor,
    sight: Sight,
    TOKENS: tl.constexpr,
) -> tl.tuple:
    """The (first token, sample, head) of one of a launch's tasks, which start in order.

    They take a band of heads that fits in the L2 cache, and within it go tile by tile, so that the
    tiles with the most work can all come first.
    """
    tiles = padded(sight.queries if SIDE == OF_QUERIES else sight.keys) // TOKENS
    first = task // (band * tiles) * band
    size, index = tl.minimum(band, tasks // tiles - first), task - first * tiles
    tile, head = index // size, first + index % size
    sample = (head // heads).to(tl.int64)
    if sight.table is not None:
        start = tl.multiple_of(tl.load(_row(sight, sample, SIDE, 2) + tile * TOKENS), TOKENS)
    else:
        start = (tiles - 1 - tile if SIDE == OF_QUERIES else tile) * TOKENS
    return start, sample, (head % heads).to(tl.int64)


@triton.jit
def my_tokens(
    SIDE: tl.constexpr, heads: tl.tensor, band: tl.tensor, sight: Sight, TOKENS: tl.constexpr
) -> tl.tuple:
    """`tokens_of`, where each program has one task."""
    return tokens_of(SIDE, tl.program_id(0), tl.num_programs(0), heads, band, sight, TOKENS)


@triton.jit
def _row(sight: Sight, sample: tl.tensor, side: tl.tensor, row: tl.constexpr) -> tl.tensor:
    length = padded(tl.maximum(sight.queries, sight.keys))
    return sight.table + (6 * sample + 3 * side + row) * length


def fill_table(
    table: Tensor, documents: Tensor, queries: int, keys: int, lead: int, window: int | None
) -> None:
    batch, blocks = len(table), table.shape[3] // PADDING
    sizes = *documents.stride(), queries, keys, lead, window
    launch(spans_kernel, (batch * blocks, 2), table, table, documents, *sizes, num_warps=4)
    grid = batch * triton.cdiv(blocks, SORTED_BLOCKS), 2
    launch(order_kernel, grid, table, table, queries, keys, SORTED_BLOCKS, num_warps=8)


@triton.jit(do_not_specialize=["batch_stride", "stride", "queries", "keys", "lead", "window"])
def spans_kernel(
    table: tl.tensor,
    documents: tl.tensor,
    batch_stride: tl.tensor,
    stride: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    lead: tl.tensor,
    window: tl.tensor,
) -> None:
    """A program takes a block of one side's tokens. A document is a run of equal ids."""
    sight = Sight(queries, keys, lead, window, table)
    blocks = padded(tl.maximum(queries, keys)) // _PADDING
    sample, side = (tl.program_id(0) // blocks).to(tl.int64), tl.program_id(1)
    token = tl.program_id(0) % blocks * _PADDING + tl.arange(0, _PADDING)
    position = tl.minimum(token + tl.where(side == OF_QUERIES, keys - queries, 0), keys - 1)
    ids, stride = documents + sample * batch_stride, stride.to(tl.int64)

    # A document's ends are within the block, or else they are the nearest ones outside it.
    first = tl.where(_begins(ids, stride, position, keys), position, 0)
    stop = tl.where(_begins(ids, stride, position + 1, keys), position + 1, keys)
    lowest, highest = tl.min(position), tl.max(position)
    before, after, reach = -1, keys + 1, tl.arange(0, _SEARCH)
    while (before < 0) | (after > keys):
        left, right = lowest - reach, highest + 1 + reach
        before = tl.maximum(before, tl.max(tl.where(_begins(ids, stride, left, keys), left, -1)))
        ends = tl.where(_begins(ids, stride, right, keys), right, keys + 1)
        after = tl.minimum(after, tl.min(ends))
        before = tl.where(lowest < 0, 0, before)
        reach += _SEARCH
    first = tl.maximum(before, tl.associative_scan(first, 0, _larger))
    stop = tl.minimum(after, tl.associative_scan(stop, 0, _smaller, reverse=True))

    if side == OF_QUERIES:
        least, most = _span_without_documents(OF_QUERIES, token, sight)
    else:
        least, most = _span_without_documents(OF_KEYS, token, sight)
        first, stop = first + queries - keys, stop + queries - keys
    stop = tl.maximum(0, tl.minimum(stop, most))
    first = tl.minimum(tl.maximum(first, least), stop)
    tl.store(_row(sight, sample, side, 0) + token, first)
    tl.store(_row(sight, sample, side, 1) + token, stop)


@triton.jit
def _larger(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b)


@triton.jit
def _smaller(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.minimum(a, b)


@triton.jit
def _begins(ids: tl.tensor, stride: tl.tensor, position: tl.tensor, keys: tl.tensor) -> tl.tensor:
    """Whether a document begins at each position. One begins at 0, and one just past the end."""
    inside = (position > 0) & (position < keys)
    own = tl.load(ids + position * stride, inside, 0)
    previous = tl.load(ids + (position - 1) * stride, inside, 0)
    return (own != previous) | (position == 0) | (position == keys)


@triton.jit(do_not_specialize=["queries", "keys"])
def order_kernel(
    table: tl.tensor, queries: tl.tensor, keys: tl.tensor, BLOCKS: tl.constexpr
) -> None:
    """A program sorts some of one side's blocks by their work, the most first."""
    sight = Sight(queries, keys, 0, None, table)
    blocks = padded(tl.maximum(queries, keys)) // _PADDING
    groups, side = tl.cdiv(blocks, BLOCKS), tl.program_id(1)
    sample, base = (tl.program_id(0) // groups).to(tl.int64), tl.program_id(0) % groups * BLOCKS
    block = base + tl.arange(0, BLOCKS)
    real = block * _PADDING < tl.where(side == OF_QUERIES, queries, keys)
    first = tl.load(_row(sight, sample, side, 0) + block * _PADDING, real, 1)
    last = _row(sight, sample, side, 1) + _PADDING - 1
    work = tl.load(last + block * _PADDING, real, 0) - first
    more, same = work[None, :] > work[:, None], work[None, :] == work[:, None]
    rank = base + tl.sum((more | (same & (block[None, :] < block[:, None]))).to(tl.int32), 1)
    within = tl.arange(0, _PADDING)[None, :]
    order = _row(sight, sample, side, 2) + rank[:, None] * _PADDING + within
    tl.store(order, block[:, None] * _PADDING + within, block[:, None] < blocks)
