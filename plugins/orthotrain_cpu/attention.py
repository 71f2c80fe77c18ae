"""`ops.attention=native`: tiled online softmax, with the contract's dropout inside."""

from ctypes import Structure, c_float, c_int64, c_void_p
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from orthotrain import DropoutKey, custom_op, visible_keys
from orthotrain_cpu.calling import by_head, call, dense_rows, key_arguments, mask

_TILE = 32  # QUERIES in attention.c


class _Problem(Structure):
    _fields_ = (("sizes", c_int64 * 6), ("seen", c_void_p), ("scale", c_float))


def _problem(q: Tensor, k: Tensor, seen: Tensor, scale: float) -> _Problem:
    """The caller keeps `seen` alive."""
    (batch, heads, queries, dim), (_, kv_heads, keys, _) = q.shape, k.shape
    return _Problem((batch, heads, kv_heads, queries, keys, dim), seen.data_ptr(), scale)


def _scratch(q: Tensor, tiles: int) -> Tensor:
    return q.new_empty((torch.get_num_threads(), tiles, q.shape[3], _TILE))


@custom_op("orthotrain_cpu::attention")
def _forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    seen: Tensor,
    scale: float,
    key: Tensor | None,
    site: int,
    p: float,
) -> tuple[Tensor, Tensor]:
    out, statistics = _empty_outputs(q)
    inputs = [dense_rows(x) for x in (q, k, v)]
    seen = seen.expand(2, len(q), -1).contiguous()
    settings = _problem(q, k, seen, scale), mask(key, site, p)
    call("attention", by_head(out), statistics, _scratch(q, 2), *map(by_head, inputs), *settings)
    return out, statistics


@custom_op("orthotrain_cpu::attention_backward")
def _backward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    d_out: Tensor,
    statistics: Tensor,
    seen: Tensor,
    scale: float,
    key: Tensor | None,
    site: int,
    p: float,
) -> tuple[Tensor, Tensor, Tensor]:
    grads = _empty_grads(q, k)
    inputs = [dense_rows(x) for x in (q, k, v, out, d_out)]
    views = map(by_head, (*grads, *inputs))
    seen = seen.expand(2, len(q), -1).contiguous()
    settings = _problem(q, k, seen, scale), mask(key, site, p)
    call("attention_backward", *views, statistics.contiguous(), _scratch(q, 3), *settings)
    return grads


@_forward.register_fake
def _empty_outputs(q: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    """The output is laid out token by token, so the model can join its heads without a copy."""
    batch, heads, queries, dim = q.shape
    out = q.new_empty_strided(q.shape, (queries * heads * dim, dim, heads * dim, 1))
    return out, q.new_empty((batch, heads, (queries + _TILE - 1) // _TILE, 2, _TILE))


@_backward.register_fake
def _empty_grads(q: Tensor, k: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    return q.new_empty(q.shape), k.new_empty(k.shape), k.new_empty(k.shape)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, *settings: Any) -> Tensor:
        outputs: tuple[Tensor, Tensor] = _forward(q, k, v, *settings)
        seen, ctx.scale, key, ctx.site, ctx.p = settings
        ctx.save_for_backward(q, k, v, *outputs, seen, key)
        return outputs[0]

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        *rows, statistics, seen, key = ctx.saved_tensors
        dim = d_out.shape[3]
        spare = -dim % _TILE  # backward's products run along the head, a whole tile at a time
        rows = [pad(x, (0, spare)) if spare else x for x in (*rows, d_out)]
        grads = _backward(*rows, statistics, seen, ctx.scale, key, ctx.site, ctx.p)
        return *(grad[..., :dim] if spare else grad for grad in grads), *[None] * 5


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
    seen = visible_keys(
        q.shape[2], k.shape[2], causal=causal, window=window, documents=documents, device=q.device
    )
    settings = seen, scale, *key_arguments(dropout_key, p)
    out: Tensor = _Attention.apply(q, k, v, *settings)  # type: ignore[no-untyped-call, unused-ignore]
    return out
