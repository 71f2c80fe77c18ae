"""`ops.embedding=fused`: backward sums each token id's gradients in a fixed order.

PyTorch's own backward sums with atomics when the vocabulary is small. Here the gradient's rows are
sorted by token id, which the kernels call a class. They are first summed in chunks of one size, so
that a common class takes little longer than a rare one.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from orthotrain import custom_op, gradient_dtype, take_gradient
from orthotrain_triton.launching import launch
from orthotrain_triton.products import as_leaf

CHUNK = 32  # rows
COLUMNS = 256  # of each program, which is one warp


@triton.jit
def _my_columns(width: tl.tensor, COLUMNS: tl.constexpr) -> tl.tuple:
    """The row that this program writes, and its columns there."""
    across = tl.cdiv(width, COLUMNS)
    row, block = tl.program_id(0) // across, tl.program_id(0) % across
    return row.to(tl.int64), block * COLUMNS + tl.arange(0, COLUMNS)


@triton.jit
def _sum_rows(
    x: tl.tensor,
    order: tl.tensor,  # None to take the rows in their own order
    start: tl.tensor,
    stop: tl.tensor,
    column: tl.tensor,
    width: tl.tensor,
) -> tl.tensor:
    total = tl.zeros(column.shape, tl.float32)
    for first in range(start, stop, 4):
        place = first + tl.arange(0, 4)[:, None]
        row = place if order is None else tl.load(order + place, place < stop, 0)
        values = tl.load(x + row * width + column, (place < stop) & (column < width), 0.0)
        total += tl.sum(values.to(tl.float32), 0)
    return total


@triton.jit
def _chunks_kernel(
    dy: tl.tensor,  # (tokens, width)
    order: tl.tensor,  # its rows, sorted by class
    chunk_sums: tl.tensor,
    width: tl.tensor,
    CHUNK: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    chunk, column = _my_columns(width, COLUMNS)
    total = _sum_rows(dy, order, chunk * CHUNK, (chunk + 1) * CHUNK, column, width)
    tl.store(chunk_sums + chunk * width + column, total, column < width)


@triton.jit
def _classes_kernel(
    dy: tl.tensor,
    order: tl.tensor,
    chunk_sums: tl.tensor,
    starts: tl.tensor,  # (vocabulary + 1): where each class begins in the order
    d_weight: tl.tensor,
    width: tl.tensor,
    ADD: tl.constexpr,
    CHUNK: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    my_class, column = _my_columns(width, COLUMNS)
    start, stop = tl.load(starts + my_class), tl.load(starts + my_class + 1)
    chunk_start = tl.cdiv(start, CHUNK)  # of the chunks that hold this class alone
    chunk_stop = tl.maximum(chunk_start, stop // CHUNK)
    total = _sum_rows(dy, order, start, tl.minimum(stop, chunk_start * CHUNK), column, width)
    total += _sum_rows(chunk_sums, None, chunk_start, chunk_stop, column, width)
    total += _sum_rows(dy, order, chunk_stop * CHUNK, stop, column, width)
    at, inside = d_weight + my_class * width + column, column < width
    if ADD:
        inside = column < tl.where(start < stop, width, 0)
        total += tl.load(at, inside)
    tl.store(at, total, inside)


@custom_op("orthotrain_triton::embedding_backward")
def _backward(dy: Tensor, tokens: Tensor, vocabulary: int, dtype: torch.dtype) -> Tensor:
    return _sum_into(_gradient(dy, tokens, vocabulary, dtype), dy, tokens, add=False)


def _sum_into(d_weight: Tensor, dy: Tensor, tokens: Tensor, *, add: bool) -> Tensor:
    vocabulary, width = d_weight.shape
    classes, order = tokens.flatten().int().sort(stable=True)  # int32 sorts in half the passes
    every_class = torch.arange(vocabulary + 1, dtype=classes.dtype, device=dy.device)
    starts = torch.searchsorted(classes, every_class)
    chunk_sums = dy.new_empty((len(order) // CHUNK, width), dtype=torch.float32)
    rows, sizes = (dy.contiguous(), order, chunk_sums), (CHUNK, COLUMNS)
    across = triton.cdiv(width, COLUMNS)
    launch(_chunks_kernel, (len(chunk_sums) * across,), dy, *rows, width, *sizes, num_warps=1)
    grid = (vocabulary * across,)
    launch(_classes_kernel, grid, dy, *rows, starts, d_weight, width, add, *sizes, num_warps=1)
    return d_weight


@_backward.register_fake
def _gradient(dy: Tensor, tokens: Tensor, vocabulary: int, dtype: torch.dtype) -> Tensor:
    return dy.new_empty((vocabulary, dy.shape[-1]), dtype=dtype)


class _Embedding(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tokens: Tensor, weight: Tensor, dtype: torch.dtype) -> Tensor:
        ctx.vocabulary, ctx.leaf = len(weight), as_leaf(weight)
        ctx.weight_dtype = gradient_dtype(weight)
        ctx.save_for_backward(tokens)
        rows = functional.embedding(tokens, weight)
        # Compiled by torch 2.11, a result that ends in a needless cast gets no gradient.
        return rows if rows.dtype == dtype else rows.to(dtype)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[None, Tensor, None]:
        if (total := take_gradient(ctx.leaf)) is not None:
            return None, _sum_into(total, dy, *ctx.saved_tensors, add=True), None
        return None, _backward(dy, *ctx.saved_tensors, ctx.vocabulary, ctx.weight_dtype), None


def embedding(tokens: Tensor, weight: Tensor, *, dtype: torch.dtype) -> Tensor:
    y: Tensor = _Embedding.apply(tokens, weight, dtype)  # type: ignore[no-untyped-call, unused-ignore]
    return y
