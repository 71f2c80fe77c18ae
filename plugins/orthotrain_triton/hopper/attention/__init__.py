"""Attention with heads of 128 on an H100 or H200."""

from typing import Any

import torch
import triton.experimental.gluon.language as gl
from torch import Tensor
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from orthotrain_triton.hopper.attention.dkdv import dkdv_kernel
from orthotrain_triton.hopper.attention.dq import dq_kernel
from orthotrain_triton.hopper.attention.forward import forward_kernel
from orthotrain_triton.hopper.attention.pipeline import ROWS
from orthotrain_triton.launching import cdiv, launch, multiprocessors

FORWARD_KEYS = 128  # in a tile; all other tiles have ROWS tokens
_TILE_LAYOUT, _ROW_LAYOUT = gl.NVMMASharedLayout(128, 16, 4), gl.NVMMASharedLayout(0, 32, 2)


def forward(
    q: Tensor, k: Tensor, v: Tensor, out: Tensor, log_sums: Tensor, settings: tuple[Any, ...]
) -> None:
    """`settings` are the kernels' arguments from `bits` to `band`.

    Each kernel lists them, since Triton would compile anew for other sizes inside a tuple.
    """
    tiles = _tiles(q), _tiles(k, FORWARD_KEYS), _tiles(v, FORWARD_KEYS), _tiles(out)
    _launch(forward_kernel, q, (*tiles, log_sums), *settings)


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
    means, (bits, *others) = torch.empty_like(log_sums), settings
    inputs = [_tiles(x) for x in (q, k, v, d_out)]
    _launch(dq_kernel, q, (*inputs, _tiles(out), _tiles(dq), log_sums, means), *settings)
    tensors = *inputs, _tiles(dk), _tiles(dv), _rows(log_sums), _rows(means)
    words = None if bits is None else _rows(bits.flatten(0, 1), 2)
    _launch(dkdv_kernel, k, tensors, words, *others)


def _tiles(x: Tensor, tokens: int = ROWS.value) -> TensorDescriptor:
    return TensorDescriptor.from_tensor(x, [1, 1, tokens, 128], _TILE_LAYOUT)


def _rows(x: Tensor, rows: int = 1) -> TensorDescriptor:
    """The tiles of a matrix of 32-bit values that has a column for each query."""
    return TensorDescriptor.from_tensor(x, [rows, ROWS.value], _ROW_LAYOUT)


def _launch(kernel: Any, held: Tensor, tensors: tuple[Any, ...], *settings: Any) -> None:
    """A program for each multiprocessor, and a ticket for each 128 tokens of a head of `held`."""
    tickets = held.shape[0] * held.shape[1] * cdiv(held.shape[2], 2 * ROWS.value)
    counter = held.new_zeros(1, dtype=torch.int32)
    grid = (min(tickets, multiprocessors(held.device)),)
    launch(kernel, grid, held, *tensors, counter, tickets, *settings, num_warps=4, maxnreg=168)
