"""`ops.qkv_rope=fused`: q, k and v stay in the one buffer that their projection wrote."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from orthotrain import custom_op
from orthotrain_triton.products import weight_gradient
from orthotrain_triton.rope import turn


def _split(packed: Tensor, heads: int, kv_heads: int) -> tuple[Tensor, ...]:
    by_head = packed.unflatten(-1, (heads + 2 * kv_heads, -1)).transpose(1, 2)
    return tuple(by_head.split([heads, kv_heads, kv_heads], dim=1))


@custom_op("orthotrain_triton::rotary_projection")
def _project(
    x: Tensor, weight: Tensor, cos: Tensor, sin: Tensor, heads: int, kv_heads: int
) -> Tensor:
    packed = linear(x, weight).contiguous()
    q, k, _ = _split(packed, heads, kv_heads)
    turn((q, k), (q, k), cos, sin, 1.0)
    return packed


@custom_op("orthotrain_triton::unrotate_and_pack")
def _pack(dq: Tensor, dk: Tensor, dv: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    packed = _empty_packed(dq, dk)
    turn((dq, dk, dv), _split(packed, dq.shape[1], dk.shape[1]), cos, sin, -1.0)
    return packed


@_project.register_fake
def _(x: Tensor, weight: Tensor, *_: Any) -> Tensor:
    return x.new_empty((*x.shape[:2], weight.shape[0]))


@_pack.register_fake
def _empty_packed(dq: Tensor, dk: Tensor, *_: Any) -> Tensor:
    batch, heads, tokens, dim = dq.shape
    return dq.new_empty((batch, tokens, (heads + 2 * dk.shape[1]) * dim))


class _QkvRope(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, cos: Tensor, sin: Tensor, heads: int, kv_heads: int
    ) -> tuple[Tensor, ...]:
        ctx.weight_dtype, cast = weight.dtype, weight.to(x.dtype)
        ctx.save_for_backward(x, cast, cos, sin)
        return _split(_project(x, cast, cos, sin, heads, kv_heads), heads, kv_heads)

    @staticmethod
    def backward(ctx: Any, dq: Tensor, dk: Tensor, dv: Tensor) -> tuple[Tensor | None, ...]:
        x, cast, cos, sin = ctx.saved_tensors
        d_packed = _pack(dq, dk, dv, cos, sin)
        return d_packed @ cast, weight_gradient(d_packed, x, ctx.weight_dtype), *[None] * 4


def qkv_rope(
    x: Tensor, weight: Tensor, cos: Tensor, sin: Tensor, *, heads: int, kv_heads: int
) -> tuple[Tensor, Tensor, Tensor]:
    q, k, v = _QkvRope.apply(x, weight, cos, sin, heads, kv_heads)  # type: ignore[no-untyped-call]
    return q, k, v
