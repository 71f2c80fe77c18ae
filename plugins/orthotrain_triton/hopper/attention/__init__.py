"""Attention with heads of 128 on an H100 or H200."""

from typing import Any

import torch
import triton.experimental.gluon.language as gl
from torch import Tensor
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from orthotrain_triton.flash.tiles import within_reach
from orthotrain_triton.hopper.attention.backward import backward_kernel, prepare_kernel
from orthotrain_triton.hopper.attention.dq import TRAY_COLUMNS, TRAY_ROWS
from orthotrain_triton.hopper.attention.forward import forward_kernel
from orthotrain_triton.hopper.attention.pipeline import ROWS
from orthotrain_triton.launching import cdiv, heads, launch, multiprocessors

FORWARD_KEYS = 128  # in a tile; all other tiles have ROWS tokens
MIN_BAND = 32  # heads; with fewer, backward's tasks start too close together and wait for dq
_TILE_LAYOUT, _ROW_LAYOUT = gl.NVMMASharedLayout(128, 16, 4), gl.NVMMASharedLayout(0, 32, 2)


def forward(
    q: Tensor, k: Tensor, v: Tensor, out: Tensor, log_sums: Tensor, settings: tuple[Any, ...]
) -> None:
    """`settings` are the kernels' arguments from `bits` to `band`.

    Each kernel lists them, since Triton would compile anew for other sizes inside a tuple.
    """
    tiles = _tiles(q), _tiles(k, FORWARD_KEYS), _tiles(v, FORWARD_KEYS), _tiles(out)
    _launch(forward_kernel, q, (*tiles, log_sums, q.new_zeros(1, dtype=torch.int32)), *settings)


def backward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    d_out: Tensor,
    out: Tensor,
    dq: Tensor,
    dk: Tensor,
    dv: Tensor,
    log_sums: Tensor,
    settings: tuple[Any, ...],
) -> None:
    bits, spans, keep_scale, *others, band = settings
    means, tiles = torch.empty_like(log_sums), log_sums.numel() // ROWS.value
    marks, counter = (q.new_empty(size, dtype=torch.int32) for size in (tiles, 1))
    prepared = *(heads(within_reach(x)) for x in (d_out, out)), means, marks, counter
    launch(prepare_kernel, (tiles,), q, *prepared, keep_scale, *q.shape[1:], num_warps=8)

    sums = log_sums.new_empty(2 * tiles * TRAY_ROWS.value, TRAY_COLUMNS.value)
    trays = TensorDescriptor.from_tensor(sums, [TRAY_ROWS.value, TRAY_COLUMNS.value], _ROW_LAYOUT)
    tensors = (
        *(_tiles(x) for x in (q, k, v, d_out)),
        *(_tiles(dq, channels=ROWS.value), _tiles(dk), _tiles(dv)),
        *(_rows(log_sums), _rows(means), trays, sums, marks, counter),
    )
    words = None if bits is None else _rows(bits.flatten(0, 1), 2)
    _launch(backward_kernel, k, tensors, words, spans, keep_scale, *others, _band(k, band))


def _band(k: Tensor, forward_band: int) -> int:
    """How many heads backward takes together. The bands are even, since a short one would wait."""
    all_heads = k.shape[0] * k.shape[1]
    return cdiv(all_heads, cdiv(all_heads, max(forward_band, MIN_BAND)))


def _tiles(x: Tensor, tokens: int = ROWS.value, channels: int = 128) -> TensorDescriptor:
    return TensorDescriptor.from_tensor(x, [1, 1, tokens, channels], _TILE_LAYOUT)


def _rows(x: Tensor, rows: int = 1) -> TensorDescriptor:
    """The tiles of a matrix of 32-bit values that has a column for each query."""
    return TensorDescriptor.from_tensor(x, [rows, ROWS.value], _ROW_LAYOUT)


def _launch(kernel: Any, held: Tensor, tensors: tuple[Any, ...], *settings: Any) -> None:
    """A program for each multiprocessor, and a ticket for each 128 tokens of a head of `held`."""
    tickets = held.shape[0] * held.shape[1] * cdiv(held.shape[2], 2 * ROWS.value)
    grid = (min(tickets, multiprocessors(held.device)),)
    launch(kernel, grid, held, *tensors, tickets, *settings, num_warps=4, maxnreg=168)
