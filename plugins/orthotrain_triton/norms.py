"""`ops.rmsnorm=fused` and `ops.add_norm=fused`, which share their kernels.

Those do RMSNorm, with an optional dropout and residual add before it. A program holds whole rows.
"""

import math
from itertools import compress
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from orthotrain import DropoutKey, custom_op, drop_threshold, keep_scale
from orthotrain.masks.triton import keep_elements, keep_groups, load_stream
from orthotrain_triton.launching import (
    cdiv,
    key_arguments,
    launch,
    multiprocessors,
    next_power_of_2,
    shared_memory,
)
from orthotrain_triton.products import as_leaf
from orthotrain_triton.vector_gradients import vector_gradients

_UNSPECIALISED = ["site", "threshold", "rows", "sample_rows"]


@triton.jit
def _each_row(
    vector: tl.tensor, WIDTH: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    """The vector, repeated in each row. Loading it in the tile's shape saves a layout change."""
    column = tl.broadcast_to(tl.arange(0, BLOCK)[None, :], ROWS, BLOCK)
    return tl.load(vector + column, column < WIDTH, 0.0).to(tl.float32)


@triton.jit
def _dropped(
    values: tl.tensor,  # (ROWS, BLOCK)
    stream: tl.tuple,
    scale: tl.tensor,
    row: tl.tensor,  # (ROWS, 1)
    sample_rows: tl.tensor,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    BLOCK: tl.constexpr = values.shape[1]
    sample, start = row // sample_rows, (row % sample_rows).to(tl.int64) * WIDTH
    if WIDTH % 8 == 0:
        groups = start // 8 + tl.arange(0, BLOCK // 8)[None, :]
        keep = tl.reshape(keep_groups(stream, sample, groups), values.shape)
    else:
        keep = keep_elements(stream, sample, start + tl.arange(0, BLOCK)[None, :])
    return tl.where(keep, values * scale, 0.0)


@triton.jit(do_not_specialize=_UNSPECIALISED)
def _forward_kernel(
    x: tl.tensor,
    residual: tl.tensor,  # None for a plain norm, and then so is `summed`
    weight: tl.tensor,
    bias: tl.tensor,
    summed: tl.tensor,
    y: tl.tensor,
    key: tl.tensor,
    site: tl.tensor,
    threshold: tl.tensor,
    scale: tl.tensor,
    eps: tl.tensor,
    rows: tl.tensor,
    sample_rows: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(rows.dtype) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, BLOCK)[None, :]
    at, inside = row.to(tl.int64) * WIDTH + column, (row < rows) & (column < WIDTH)
    values = tl.load(x + at, inside, 0.0).to(tl.float32)
    if residual is not None:
        before = tl.load(residual + at, inside, 0.0).to(tl.float32)
        if key is not None:
            stream = load_stream(key, site, threshold)
            values = _dropped(values, stream, scale, row, sample_rows, WIDTH)
        rounded = (before + values).to(summed.dtype.element_ty)  # as backward will read it
        tl.store(summed + at, rounded, inside)
        values = rounded.to(tl.float32)
    inverse_rms = tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / WIDTH + eps)
    out = values * inverse_rms * _each_row(weight, WIDTH, ROWS, BLOCK)
    if bias is not None:
        out += _each_row(bias, WIDTH, ROWS, BLOCK)
    tl.store(y + at, out, inside)


@triton.jit(do_not_specialize=_UNSPECIALISED)
def _backward_kernel(
    dy: tl.tensor,
    d_summed: tl.tensor,  # None for a plain norm
    x: tl.tensor,  # what was normalised
    weight: tl.tensor,
    dx: tl.tensor,
    d_branch: tl.tensor,  # dx through the dropout; None without a key
    partial_sums: tl.tensor,  # (programs, WEIGHT + BIAS, WIDTH): weight's gradient, then bias's
    key: tl.tensor,
    site: tl.tensor,
    threshold: tl.tensor,
    scale: tl.tensor,
    eps: tl.tensor,
    rows: tl.tensor,
    sample_rows: tl.tensor,
    WEIGHT: tl.constexpr,  # 0 if it is frozen, and then the compiler drops its sum
    BIAS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    column = tl.arange(0, BLOCK)[None, :]
    w = _each_row(weight, WIDTH, ROWS, BLOCK)
    d_weight, d_bias = tl.zeros((ROWS, BLOCK), tl.float32), tl.zeros((ROWS, BLOCK), tl.float32)
    if key is not None:
        stream = load_stream(key, site, threshold)
    program = tl.program_id(0)
    for first in tl.range(program * ROWS, rows, tl.num_programs(0) * ROWS, num_stages=STAGES):
        row = first + tl.arange(0, ROWS)[:, None]
        at, inside = row.to(tl.int64) * WIDTH + column, (row < rows) & (column < WIDTH)
        values = tl.load(x + at, inside, 0.0).to(tl.float32)
        grad = tl.load(dy + at, inside, 0.0).to(tl.float32)
        mean_square = tl.sum(values * values, 1, keep_dims=True) / WIDTH
        along = tl.sum(values * (grad * w), 1, keep_dims=True) / WIDTH
        inverse_rms = tl.where(row < rows, tl.rsqrt(mean_square + eps), 0.0)
        normed = values * inverse_rms
        d_weight += grad * normed
        d_bias += grad
        out = (grad * w - normed * (along * inverse_rms)) * inverse_rms
        if d_summed is not None:
            out += tl.load(d_summed + at, inside, 0.0).to(tl.float32)
        tl.store(dx + at, out, inside)
        if key is not None:
            tl.store(d_branch + at, _dropped(out, stream, scale, row, sample_rows, WIDTH), inside)
    mine = partial_sums + program * (WEIGHT + BIAS) * WIDTH + column
    if WEIGHT:
        tl.store(mine, tl.sum(d_weight, 0, keep_dims=True), column < WIDTH)
    if BIAS:
        tl.store(mine + WEIGHT * WIDTH, tl.sum(d_bias, 0, keep_dims=True), column < WIDTH)


class Tiling(NamedTuple):
    rows: int  # in a tile
    warps: int
    stages: int = 1
    programs_per_multiprocessor: int = 1


def _forward_tiling(block: int) -> Tiling:
    return Tiling(max(1, 512 // block), min(32, max(1, block // 512)))


def _backward_tiling(block: int, itemsize: int, shared: int) -> Tiling:
    stages = 3 if block * itemsize <= 8192 else 1  # each stage holds a tile in shared memory
    if block <= 1024:  # one warp holds a whole row, so its sums need no barrier
        return Tiling(min(8, 1024 // block), 1, stages, 8)
    rows = 2 if block * itemsize <= 8192 else 1
    if block * itemsize == 8192 and shared < 128 * 1024:  # three stages take up to 100 KiB
        stages = 2
    return Tiling(rows, min(32, block // 256), stages, max(1, 4096 // block))


def forward(
    x: Tensor,
    weight: Tensor,
    eps: float,
    *,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    key: Tensor | None = None,
    site: int = 0,
    p: float = 0.0,
) -> tuple[Tensor, Tensor]:
    """The norm's input, which is after the dropout and residual add, and its output."""
    width, rows = x.shape[-1], x.shape[:-1].numel()
    block = max(8, next_power_of_2(width))
    tiling = _forward_tiling(block)
    summed, y = None if residual is None else x.new_empty(x.shape), x.new_empty(x.shape)
    launch(
        _forward_kernel,
        (cdiv(rows, tiling.rows),),
        x,
        *_dense(x, residual, weight, bias),
        *(summed, y, key, site, drop_threshold(p), keep_scale(p), eps),
        *(rows, x.shape[1:-1].numel(), width, block, tiling.rows),
        num_warps=tiling.warps,
    )
    return x if summed is None else summed, y


def backward(
    dy: Tensor,
    x: Tensor,
    weight: Tensor,
    eps: float,
    wanted: list[bool],  # whether to compute the gradient of the weight, and that of the bias
    *,
    d_summed: Tensor | None = None,
    key: Tensor | None = None,
    site: int = 0,
    p: float = 0.0,
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of the norm's input, of the dropout's input, and of the parameters.

    The second is empty without a key. The third is the shares that `vector_gradients` takes.
    """
    width, rows = x.shape[-1], x.shape[:-1].numel()
    (block, tiling), partial_sums = _block_and_tiling(x), _empty_shares(x, sum(wanted))
    dx, d_branch = x.new_empty(x.shape), x.new_empty(0 if key is None else x.shape)
    launch(
        _backward_kernel,
        (len(partial_sums),),
        x,
        *_dense(dy, d_summed, x, weight),
        *(dx, None if key is None else d_branch, partial_sums),
        *(key, site, drop_threshold(p), keep_scale(p), eps, rows, x.shape[1:-1].numel()),
        *(*map(int, wanted), width, block, tiling.rows, tiling.stages),
        num_warps=tiling.warps,
    )
    return dx, d_branch, partial_sums


def _block_and_tiling(x: Tensor) -> tuple[int, Tiling]:
    """For backward."""
    block = max(8, next_power_of_2(int(x.shape[-1])))
    return block, _backward_tiling(block, x.itemsize, shared_memory(x.device))


def _empty_shares(x: Tensor, vectors: int) -> Tensor:
    tiling, rows = _block_and_tiling(x)[1], math.prod(x.shape[:-1])
    most = tiling.programs_per_multiprocessor * multiprocessors(x.device)
    programs = min(most, cdiv(rows, tiling.rows))
    return x.new_empty((programs, vectors, x.shape[-1]), dtype=torch.float32)


def _dense(*tensors: Tensor | None) -> list[Tensor | None]:
    return [None if x is None else x.contiguous() for x in tensors]


@custom_op("orthotrain_triton::rmsnorm")
def _rmsnorm(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float) -> Tensor:
    return forward(x, weight, eps, bias=bias)[1]


@custom_op("orthotrain_triton::rmsnorm_backward")
def _rmsnorm_backward(
    dy: Tensor, x: Tensor, weight: Tensor, wanted: list[bool], eps: float
) -> tuple[Tensor, Tensor]:
    dx, _, shares = backward(dy, x, weight, eps, wanted)
    return dx, shares


@_rmsnorm.register_fake
def _(x: Tensor, *_: Any) -> Tensor:
    return x.new_empty(x.shape)


@_rmsnorm_backward.register_fake
def _(
    dy: Tensor, x: Tensor, weight: Tensor, wanted: list[bool], eps: float
) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape), _empty_shares(x, sum(wanted))


def _save_rmsnorm(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, weight, bias, ctx.eps = inputs
    ctx.wanted = [weight.requires_grad, bias is not None and bias.requires_grad]
    ctx.leaves = [as_leaf(one) for one in compress((weight, bias), ctx.wanted)]
    ctx.save_for_backward(x, weight)


def _differentiate_rmsnorm(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
    """Autograd casts each vector's fp32 gradient to that vector's dtype."""
    dx, shares = _rmsnorm_backward(dy, *ctx.saved_tensors, ctx.wanted, ctx.eps)
    sums = vector_gradients(shares, ctx.leaves)
    return dx, sums[0] if ctx.wanted[0] else None, sums[-1] if ctx.wanted[1] else None, None


_rmsnorm.register_autograd(_differentiate_rmsnorm, setup_context=_save_rmsnorm)


def rmsnorm(x: Tensor, weight: Tensor, bias: Tensor | None = None, *, eps: float = 1e-5) -> Tensor:
    y: Tensor = _rmsnorm(x, weight, bias, eps)
    return y


@custom_op("orthotrain_triton::add_norm")
def _add_norm(
    branch: Tensor,
    residual: Tensor,
    weight: Tensor,
    key: Tensor | None,
    site: int,
    p: float,
    eps: float,
) -> tuple[Tensor, Tensor]:
    return forward(branch, weight, eps, residual=residual, key=key, site=site, p=p)


@custom_op("orthotrain_triton::add_norm_backward")
def _add_norm_backward(
    d_stream: Tensor,
    dy: Tensor,
    stream: Tensor,
    weight: Tensor,
    key: Tensor | None,
    site: int,
    p: float,
    eps: float,
    for_weight: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    return backward(
        dy, stream, weight, eps, [for_weight, False], d_summed=d_stream, key=key, site=site, p=p
    )


@_add_norm.register_fake
def _(branch: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return branch.new_empty(branch.shape), branch.new_empty(branch.shape)


@_add_norm_backward.register_fake
def _(
    d_stream: Tensor, dy: Tensor, stream: Tensor, weight: Tensor, key: Tensor | None, *rest: Any
) -> tuple[Tensor, Tensor, Tensor]:
    return (
        stream.new_empty(stream.shape),
        stream.new_empty(0 if key is None else stream.shape),
        _empty_shares(stream, int(rest[-1])),
    )


def _save_add_norm(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    _, _, weight, key, *ctx.settings = inputs
    ctx.leaf = as_leaf(weight)
    ctx.save_for_backward(output[0], weight, key)


def _differentiate_add_norm(ctx: Any, d_stream: Tensor, dy: Tensor) -> tuple[Tensor | None, ...]:
    (stream, weight, key), for_weight = ctx.saved_tensors, ctx.needs_input_grad[2]
    d_residual, d_branch, shares = _add_norm_backward(
        d_stream, dy, stream, weight, key, *ctx.settings, for_weight
    )
    d_weight = vector_gradients(shares, [ctx.leaf])[0] if for_weight else None
    return d_residual if key is None else d_branch, d_residual, d_weight, *[None] * 4


_add_norm.register_autograd(_differentiate_add_norm, setup_context=_save_add_norm)


def add_norm(
    branch: Tensor,
    residual: Tensor,
    weight: Tensor,
    *,
    eps: float = 1e-5,
    p: float = 0.0,
    key: DropoutKey | None = None,
) -> tuple[Tensor, Tensor]:
    stream, normed = _add_norm(branch, residual, weight, *key_arguments(key, p, branch), p, eps)
    return stream, normed
