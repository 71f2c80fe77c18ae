"""The loss's two later products, over as many rows as the device says there are.

That count is a multiple of TILE_ROWS, and the rows past it hold anything.
"""

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from orthotrain_triton.hopper import TILE_COLUMNS, TILE_DEPTH, TILE_ROWS
from orthotrain_triton.launching import launch, multiprocessors

WARPS, STAGES = 8, 4
MAX_SPLITS = 8  # of a whole chunk's sum over the classes


@triton.jit(do_not_specialize=["count", "slots"])
def _hidden_kernel(
    d_logits: tl.tensor_descriptor,  # (tokens, padded)
    weight: tl.tensor_descriptor,  # (padded, width)
    shares: tl.tensor,  # (slots · ROWS, width): all the rows for one split, then for the next
    count: tl.tensor,
    slots: tl.tensor,
    padded: tl.tensor,
    width: tl.tensor,
) -> None:
    """The result has few tiles, so their sums are split to fill the card: fewer rows, more ways."""
    ROWS: tl.constexpr = d_logits.block_shape[0]
    DEPTH: tl.constexpr = weight.block_shape[0]
    COLUMNS: tl.constexpr = weight.block_shape[1]
    across, down = tl.cdiv(width, COLUMNS), tl.load(count) // ROWS
    slot, column = tl.program_id(0) // across, tl.program_id(0) % across * COLUMNS
    splits = slots // tl.maximum(down, 1)
    if slot < splits * down:
        length = tl.cdiv(padded, splits * DEPTH) * DEPTH
        row, start = slot % down * ROWS, slot // down * length
        sums = tl.zeros((ROWS, COLUMNS), tl.float32)
        for k in range(start, tl.minimum(start + length, padded), DEPTH):
            sums = tl.dot(d_logits.load([row, k]), weight.load([k, column]), sums)
        rows = slot.to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
        columns = column + tl.arange(0, COLUMNS)[None, :]
        tl.store(shares + rows * width + columns, sums, columns < width)


@triton.jit(do_not_specialize=["count", "slots"])
def _scatter_kernel(
    shares: tl.tensor,
    factors: tl.tensor,
    order: tl.tensor,
    d_hidden: tl.tensor,
    count: tl.tensor,
    slots: tl.tensor,
    width: tl.tensor,
    ROWS: tl.constexpr,
) -> None:
    """Add up a row's shares in a fixed order, and put the sum where its token came from."""
    token, rows = tl.program_id(0).to(tl.int64), tl.load(count)
    column = tl.program_id(1) * 1024 + tl.arange(0, 1024)
    total = tl.zeros((1024,), tl.float32)
    if token < rows:
        for split in range(slots // (rows // ROWS)):
            total += tl.load(shares + (split * rows + token) * width + column, column < width)
        if factors is not None:
            total *= tl.load(factors + token)
    tl.store(d_hidden + tl.load(order + token) * width + column, total, column < width)


def fill_hidden_gradient(
    d_hidden: Tensor,
    order: Tensor,  # where in `d_hidden` each row goes
    d_logits: Tensor,
    weight: Tensor,
    factors: Tensor | None,
    count: Tensor,
) -> None:
    (padded, width), cores = weight.shape, multiprocessors(weight.device)
    down, across = triton.cdiv(len(order), TILE_ROWS), triton.cdiv(width, TILE_COLUMNS)

    def cost(splits: int) -> float:  # the waves of programs, and the depth and ending of each
        return int(triton.cdiv(down * across * splits, cores)) * (padded / splits + 1024)

    slots = down * min(range(1, MAX_SPLITS + 1), key=cost)
    shares = d_hidden.new_empty((slots * TILE_ROWS, width))
    launch(
        _hidden_kernel,
        (slots * across,),
        weight,
        TensorDescriptor.from_tensor(d_logits, [TILE_ROWS, TILE_DEPTH]),
        TensorDescriptor.from_tensor(weight, [TILE_DEPTH, TILE_COLUMNS]),
        *(shares, count, slots, padded, width),
        num_warps=WARPS,
        num_stages=STAGES,
    )
    grid, tensors = (len(order), triton.cdiv(width, 1024)), (shares, factors, order, d_hidden)
    launch(_scatter_kernel, grid, weight, *tensors, count, slots, width, TILE_ROWS)


@triton.jit
def _factors_kernel(x: tl.tensor, factors: tl.tensor, width: tl.tensor) -> None:
    token, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * 1024 + tl.arange(0, 1024)
    at = x + token * width + column
    tl.store(at, tl.load(at, column < width) * tl.load(factors + token), column < width)


@triton.jit
def _halves(x: tl.tensor) -> tl.tuple:
    return tl.split(x.reshape(x.shape[0], 2, x.shape[1] // 2).permute(0, 2, 1))


@triton.jit(do_not_specialize=["count"])
def _weight_kernel(
    d_logits: tl.tensor_descriptor,  # (tokens, padded)
    hidden: tl.tensor_descriptor,  # (tokens, width)
    d_weight: tl.tensor_descriptor,  # (vocabulary, width)
    to_add_to: tl.tensor,  # the same matrix, or None to overwrite it
    count: tl.tensor,
    vocabulary: tl.tensor,
    width: tl.tensor,
) -> None:
    DEPTH: tl.constexpr = hidden.block_shape[0]
    ROWS: tl.constexpr = d_logits.block_shape[1]
    COLUMNS: tl.constexpr = hidden.block_shape[1]
    tokens, across = tl.load(count), tl.cdiv(width, COLUMNS)
    if tokens > 0:
        tiles = tl.cdiv(vocabulary, ROWS) * across
        for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), flatten=True):
            row, column = tile // across * ROWS, tile % across * COLUMNS
            sums = tl.zeros((ROWS, COLUMNS), tl.float32)
            for k in range(0, tokens, DEPTH):
                sums = tl.dot(d_logits.load([k, row]).T, hidden.load([k, column]), sums)
            halves = _halves(sums)
            for part in tl.static_range(4):  # a whole tile wouldn't fit in shared memory
                values = _halves(halves[part // 2])[part % 2]
                first = column + part * (COLUMNS // 4)
                if to_add_to is None:
                    d_weight.store([row, first], values)
                else:  # once to each element, so the order is fixed; nothing waits for the sum
                    rows = row + tl.arange(0, ROWS)[:, None].to(tl.int64)
                    columns = first + tl.arange(0, COLUMNS // 4)[None, :]
                    inside = (rows < vocabulary) & (columns < width)
                    tl.atomic_add(to_add_to + rows * width + columns, values, inside, "relaxed")


def add_to_weight_gradient(
    d_weight: Tensor,
    d_logits: Tensor,
    hidden: Tensor,  # its rows are multiplied by `factors` in place
    factors: Tensor | None,
    count: Tensor,
    *,
    is_first: bool,
) -> None:
    vocabulary, width = d_weight.shape
    if factors is not None:
        launch(
            _factors_kernel, (len(hidden), triton.cdiv(width, 1024)), hidden, hidden, factors, width
        )
    tiles = triton.cdiv(vocabulary, TILE_ROWS) * triton.cdiv(width, TILE_COLUMNS)
    launch(
        _weight_kernel,
        (min(tiles, multiprocessors(hidden.device)),),
        hidden,
        TensorDescriptor.from_tensor(d_logits, [TILE_DEPTH, TILE_ROWS]),
        TensorDescriptor.from_tensor(hidden, [TILE_DEPTH, TILE_COLUMNS]),
        TensorDescriptor.from_tensor(d_weight, [TILE_ROWS, TILE_COLUMNS // 4]),
        *(None if is_first else d_weight, count, vocabulary, width),
        num_warps=WARPS,
        num_stages=STAGES,
    )
