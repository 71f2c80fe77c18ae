"""`ops.attention=flash` on a GPU: the launchers, as custom ops."""

import importlib
import math
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from orthotrain import DropoutKey, custom_op, drop_threshold, keep_scale
from orthotrain_triton.flash.backward import dkdv_kernel, dq_kernel
from orthotrain_triton.flash.dropout import draw_kernel
from orthotrain_triton.flash.forward import forward_kernel
from orthotrain_triton.flash.sight import fill_table
from orthotrain_triton.flash.tiles import PADDING, Tile, choose_tiles, within_reach
from orthotrain_triton.hopper.compilers import suits_gluon
from orthotrain_triton.launching import (
    capability,
    empty_heads,
    heads,
    key_arguments,
    launch,
    next_power_of_2,
    shared_memory,
    suits_tma,
)

# A call keeps its dropout mask for backward, up to this size. Past it, each kernel draws the mask.
MAX_MASK_BYTES = 256 << 20
# Programs work through the heads in bands, whose k and v take this much of the L2 cache.
BAND_BYTES = 16 << 20


class _Launcher:
    """The arguments that the three kernels have in common."""

    def __init__(
        self,
        q: Tensor,
        k: Tensor,
        bits: Tensor,
        table: Tensor,
        key: Tensor | None,
        site: int,
        p: float,
        causal: bool,
        window: int | None,
        scale: float,
    ) -> None:
        (self.batch, self.heads, self.queries, dim), self.keys = q.shape, k.shape[2]
        block_dim = max(16, next_power_of_2(dim))
        self.tiles = choose_tiles(block_dim, q.itemsize, shared_memory(q.device), capability(q))
        self.beside, self.dim, self.block_dim = q, dim, block_dim
        lead = self.keys - self.queries if causal else self.keys
        self.sight = self.queries, self.keys, lead, window
        self.table = table if table.numel() else None
        band = max(1, BAND_BYTES // (2 * max(PADDING, self.keys) * block_dim * q.itemsize))
        self.drawing = None if bits.numel() else key, site, drop_threshold(p)
        self.arguments = (
            *((bits, bits.shape[1]) if bits.numel() else (None, 0)),
            *(keep_scale(p), scale * math.log2(math.e)),
            *(self.heads, self.heads // k.shape[1], *self.sight, self.table),
            min(band, self.batch * self.heads),
        )

    def __call__(self, kernel: Any, tile: Tile, tiles: int, **tensors: Tensor) -> None:
        """Launch `tiles` programs for each sample."""
        lengths = {"q": tile.queries, "d_out": tile.queries, "k": tile.keys, "v": tile.keys}
        tma = tile.tma and all(suits_tma(tensors[name]) for name in lengths if name in tensors)

        def argument(name: str, x: Tensor) -> Any:
            if tma and name in lengths:
                return TensorDescriptor.from_tensor(x, [1, 1, lengths[name], self.block_dim])
            return heads(within_reach(x)) if x.ndim == 4 else x

        launch(
            kernel,
            (self.batch * tiles,),
            self.beside,
            *(argument(name, x) for name, x in tensors.items()),
            *(*self.drawing, *self.arguments, self.dim, self.block_dim, tile.queries, tile.keys),
            num_warps=tile.warps,
            num_stages=tile.stages,
            maxnreg=tile.registers,
        )

    def suits_hopper(self, *tensors: Tensor) -> bool:
        """Whether the kernels in hopper/attention/ can serve. They can't draw a mask."""
        fits = self.block_dim == 128 and self.queries > 64 and self.drawing[0] is None
        return fits and suits_gluon("attention", *tensors)

    def query_tiles(self, tile: Tile) -> int:
        return self.heads * _padded(self.queries) // tile.queries


def _hopper() -> ModuleType:
    """Imported on first use, so that no other card or release of Triton depends on it."""
    return importlib.import_module("orthotrain_triton.hopper.attention")


def _padded(length: int) -> int:
    return (length + PADDING - 1) // PADDING * PADDING


@custom_op("orthotrain_triton::flash_attention")
def _forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    key: Tensor | None,
    documents: Tensor | None,
    site: int,
    p: float,
    causal: bool,
    window: int | None,
    scale: float,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    out, log_sums, bits, table = _outputs(q, k, v, key, documents, site, p, causal, window)
    run = _Launcher(q, k, bits, table, key, site, p, causal, window, scale)
    if documents is not None:
        fill_table(table, documents, *run.sight)
    if bits.numel():
        grid = len(bits) * _padded(run.queries) // PADDING, min(8, bits.shape[1] // 4)
        sizes = run.heads, *run.sight, run.table
        launch(draw_kernel, grid, q, bits, bits.shape[1], key, site, drop_threshold(p), *sizes)
    if run.suits_hopper(q, k, v, out):
        _hopper().forward(q, k, v, out, log_sums, run.arguments)
        return out, log_sums, bits, table
    tile = run.tiles.forward
    run(forward_kernel, tile, run.query_tiles(tile), q=q, k=k, v=v, out=out, log_sums=log_sums)
    return out, log_sums, bits, table


@custom_op("orthotrain_triton::flash_backward")
def _backward(
    d_out: Tensor,
    out: Tensor,
    log_sums: Tensor,
    bits: Tensor,
    table: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    key: Tensor | None,
    site: int,
    p: float,
    causal: bool,
    window: int | None,
    scale: float,
) -> tuple[Tensor, Tensor, Tensor]:
    dq, dk, dv = _gradients(d_out, out, log_sums, bits, table, q, k, v)
    run = _Launcher(q, k, bits, table, key, site, p, causal, window, scale)
    if run.suits_hopper(q, k, v, d_out, out, dq, dk, dv):
        _hopper().backward(q, k, v, d_out, out, dq, dk, dv, log_sums, run.arguments)
        return dq, dk, dv
    stats = log_sums.new_empty((*log_sums.shape, 2))
    inputs = {"q": q, "k": k, "v": v, "d_out": d_out}
    tile = run.tiles.dq
    run(
        dq_kernel,
        tile,
        run.query_tiles(tile),
        **inputs,
        out=out,
        dq=dq,
        log_sums=log_sums,
        stats=stats,
    )
    tile = run.tiles.dkdv
    key_tiles = k.shape[1] * _padded(run.keys) // tile.keys
    run(dkdv_kernel, tile, key_tiles, **inputs, dk=dk, dv=dv, stats=stats)
    return dq, dk, dv


@_forward.register_fake
def _outputs(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    key: Tensor | None,
    documents: Tensor | None,
    site: int,
    p: float,
    causal: bool,
    window: int | None,
    *_: Any,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The output, and for backward the log sums, the mask's bits and the documents' table."""
    all_heads, queries, keys = q.shape[0] * q.shape[1], _padded(q.shape[2]), _padded(k.shape[2])
    spans = keys // 32
    if window is not None:  # a block of queries sees its window, and at most two more blocks
        spans = min(spans, 1 << (int(_padded(window) + 2 * PADDING) // 32 - 1).bit_length())
    keeps_bits = key is not None and 4 * all_heads * spans * queries <= MAX_MASK_BYTES
    bits = q.new_empty((all_heads, spans, queries) if keeps_bits else 0, dtype=torch.int32)
    table = bits.new_empty(0 if documents is None else (q.shape[0], 2, 3, max(queries, keys)))
    return empty_heads(q), q.new_empty((all_heads, queries), dtype=torch.float32), bits, table


@_backward.register_fake
def _gradients(
    d_out: Tensor,
    out: Tensor,
    log_sums: Tensor,
    bits: Tensor,
    table: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *_: Any,
) -> tuple[Tensor, Tensor, Tensor]:
    return empty_heads(q), empty_heads(k), empty_heads(v)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*output, *inputs[:4])
    ctx.settings = inputs[5:]


def _differentiate(ctx: Any, d_out: Tensor, *_: None) -> tuple[Tensor | None, ...]:
    return *_backward(d_out, *ctx.saved_tensors, *ctx.settings), *[None] * 7


_forward.register_autograd(_differentiate, setup_context=_save)


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = True,
    scale: float | None = None,
    p: float = 0.0,
    dropout_key: DropoutKey | None = None,
    window: int | None = None,
    documents: Tensor | None = None,
) -> Tensor:
    scale = q.shape[3] ** -0.5 if scale is None else scale
    if scale <= 0:  # the kernels take the largest score before they scale it
        q, scale = q * (-1 if scale else 0), -scale or 1.0
    if window is not None and window >= k.shape[2]:
        window = None
    key, site = key_arguments(dropout_key, p, q)
    out: Tensor = _forward(q, k, v, key, documents, site, p, causal, window, scale)[0]
    return out
