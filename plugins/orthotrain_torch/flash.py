"""`ops.attention=flash` off the GPU: the same tiled, online-softmax algorithm, in PyTorch."""

import dataclasses
import math
from collections.abc import Iterator
from itertools import groupby
from types import EllipsisType
from typing import Any

import torch
from torch import Tensor

from orthotrain import (
    DropoutKey,
    Implementation,
    attention_keep_mask,
    custom_op,
    keep_scale,
    visible_keys,
)

TILE = 128  # the number of queries, and of keys, in a tile
Place = tuple[slice, EllipsisType, slice, slice]  # some samples, all heads, some tokens, all of dim


class _Tiles:
    """Computes the scores a tile at a time. Heads are (kv_heads, group), so k and v broadcast.

    Scores are in base 2, since `exp` is slow on the -inf of hidden keys and `exp2` isn't.
    """

    def __init__(
        self,
        q: Tensor,
        k: Tensor,
        seen: Tensor,
        key: Tensor | None,
        site: int,
        scale: float,
        p: float,
    ) -> None:
        self.dtype = torch.promote_types(q.dtype, torch.float32)
        self.kv_heads, self.scale, self.p = k.shape[1], scale * math.log2(math.e), p
        self.q, self.k = self.grouped(q), self.grouped(k)
        self.queries, self.keys = q.shape[2], k.shape[2]
        self.first, self.stop = seen.expand(2, len(q), self.queries)
        self.key = None
        if key is not None:
            seed, step, first_sample = key.tolist()
            self.key = DropoutKey(seed % 2**64, step, site, first_sample)

    def grouped(self, x: Tensor) -> Tensor:
        return torch.unflatten(
            x.to(self.dtype).contiguous(), 1, (self.kv_heads, x.shape[1] // self.kv_heads)
        )

    def rows(self) -> Iterator[tuple[Place, range]]:
        """Tiles of the queries that see a key, each with the keys that any of them sees.

        Neighbouring samples share a tile if they see the same tiles of keys.
        """
        blind = int((self.first[:1] == self.stop[:1]).sum())
        for start in range(blind, self.queries, TILE):
            queries, sample = slice(start, min(start + TILE, self.queries)), 0
            firsts = self.first[:, start] // TILE * TILE
            stops = ((self.stop[:, queries.stop - 1] + TILE - 1) // TILE * TILE).clamp(
                max=self.keys
            )
            for keys, alike in groupby(map(range, firsts.tolist(), stops.tolist())):
                samples = slice(sample, sample := sample + len(list(alike)))
                yield (samples, ..., queries, slice(None)), keys

    def along(self, rows: Place, keys: range) -> Iterator[tuple[Place, Tensor, Tensor | None]]:
        """For each tile of `keys`: its place, its scores, and dropout's factors."""
        samples, _, queries, _ = rows
        first, stop = (x[samples, None, None, queries, None] for x in (self.first, self.stop))
        seen_by_all, end = range(int(first.max()), int(stop.min())), int(stop.max())
        for start in keys[::TILE]:
            tile = range(start, min(start + TILE, end))
            columns = samples, ..., slice(tile.start, tile.stop), slice(None)
            scores = (self.q[rows] @ self.k[columns].mT).mul_(self.scale)
            if tile[0] not in seen_by_all or tile[-1] not in seen_by_all:
                key = torch.arange(tile.start, tile.stop, device=scores.device)
                scores += torch.where((first <= key) & (key < stop), 0.0, -torch.inf)
            yield columns, scores, self._factors(scores, samples.start, queries.start, start)

    def _factors(
        self, scores: Tensor, first_sample: int, first_query: int, first_key: int
    ) -> Tensor | None:
        if self.key is None:
            return None
        keep = attention_keep_mask(
            scores.flatten(1, 2).shape,
            p=self.p,
            key=dataclasses.replace(self.key, first_sample=self.key.first_sample + first_sample),
            device=scores.device,
            first_query=first_query,
            first_key=first_key,
        )
        return self.grouped(keep.view(torch.uint8)).mul_(keep_scale(self.p))


@custom_op("orthotrain_torch::flash_attention")
def _forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    seen: Tensor,
    key: Tensor | None,
    site: int,
    scale: float,
    p: float,
) -> tuple[Tensor, Tensor]:
    """The output, and each query's largest score and softmax denominator."""
    tiles = _Tiles(q, k, seen, key, site, scale, p)
    values = tiles.grouped(v)
    out, stats = tiles.q.new_zeros(tiles.q.shape), tiles.q.new_zeros(*tiles.q.shape[:-1], 2)
    for rows, keys in tiles.rows():
        mixed, (top, total) = out[rows], stats[rows].chunk(2, dim=-1)
        top.fill_(torch.finfo(top.dtype).min)  # finite, since a tile may hide all of a query's keys
        for columns, scores, factors in tiles.along(rows, keys):
            new_top = torch.maximum(top, scores.amax(-1, keepdim=True))
            weights, shrink = scores.sub_(new_top).exp2_(), (top - new_top).exp2_()
            total.mul_(shrink).add_(weights.sum(-1, keepdim=True))
            kept = weights if factors is None else weights.mul_(factors)
            mixed.mul_(shrink).add_(kept @ values[columns])
            top.copy_(new_top)
        mixed /= total
    return out.flatten(1, 2).to(q.dtype), stats.flatten(1, 2)


@custom_op("orthotrain_torch::flash_backward")
def _backward(
    grad: Tensor,
    out: Tensor,
    stats: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    seen: Tensor,
    key: Tensor | None,
    site: int,
    scale: float,
    p: float,
) -> tuple[Tensor, Tensor, Tensor]:
    tiles = _Tiles(q, k, seen, key, site, scale, p)
    grad, out, stats, values = (tiles.grouped(x) for x in (grad, out, stats, v))
    dq, dk, dv = (x.new_zeros(x.shape) for x in (tiles.q, tiles.k, values))
    for rows, keys in tiles.rows():
        d_out, (top, total) = grad[rows], stats[rows].chunk(2, dim=-1)
        mean_d_weight = (d_out * out[rows]).sum(-1, keepdim=True)
        for columns, scores, factors in tiles.along(rows, keys):
            weights = scores.sub_(top).exp2_().div_(total)
            d_weights = d_out @ values[columns].mT
            kept = weights
            if factors is not None:
                kept, d_weights = weights * factors, d_weights.mul_(factors)
            d_scores = d_weights.sub_(mean_d_weight).mul_(weights).mul_(scale)
            dq[rows] += d_scores @ tiles.k[columns]
            dk[columns] += (d_scores.mT @ tiles.q[rows]).sum(2, keepdim=True)
            dv[columns] += (kept.mT @ d_out).sum(2, keepdim=True)
    dq, dk, dv = (x.flatten(1, 2).to(q.dtype) for x in (dq, dk, dv))
    return dq, dk, dv


@_forward.register_fake
def _(q: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    stats_dtype = torch.promote_types(q.dtype, torch.float32)
    return q.new_empty(q.shape), q.new_empty((*q.shape[:3], 2), dtype=stats_dtype)


@_backward.register_fake
def _(
    grad: Tensor, out: Tensor, stats: Tensor, q: Tensor, k: Tensor, v: Tensor, *_: Any
) -> tuple[Tensor, Tensor, Tensor]:
    return q.new_empty(q.shape), k.new_empty(k.shape), v.new_empty(v.shape)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*output, *inputs[:5])
    ctx.settings = inputs[5:]


def _differentiate(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    return *_backward(grad, *ctx.saved_tensors, *ctx.settings), None, None, None, None, None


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
    key, site = (dropout_key.tensor(q.device), dropout_key.site) if dropout_key and p else (None, 0)
    scale = q.shape[3] ** -0.5 if scale is None else scale
    seen = visible_keys(
        q.shape[2], k.shape[2], causal=causal, window=window, documents=documents, device=q.device
    )
    out: Tensor = _forward(q, k, v, seen, key, site, scale, p)[0]
    return out


IMPLEMENTATIONS = [
    Implementation(
        "attention",
        "flash",
        attention,
        capturable=False,
        priority=10,
        description="tiled online softmax, in PyTorch",
    )
]
