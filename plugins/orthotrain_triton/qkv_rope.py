"""`ops.qkv_rope=fused`: q, k and v stay in the one buffer that their projection wrote.

Under QK-norm backward needs that buffer as it was, so q and k go to a second one.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from orthotrain import cast_weight, custom_op
from orthotrain_triton import qk_norm
from orthotrain_triton.products import weight_gradient
from orthotrain_triton.qk_norm import split
from orthotrain_triton.rope import turn


@custom_op("orthotrain_triton::rotary_projection")
def _project(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    heads: int,
    kv_heads: int,
) -> Tensor:
    packed = linear(x, weight, bias).contiguous()
    q, k, _ = split(packed, heads, kv_heads)
    turn((q, k), (q, k), cos, sin, 1.0)
    return packed


@custom_op("orthotrain_triton::unrotate_and_pack")
def _pack(dq: Tensor, dk: Tensor, dv: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    packed = _empty_packed(dq, dk)
    turn((dq, dk, dv), split(packed, dq.shape[1], dk.shape[1]), cos, sin, -1.0)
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
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        q_norm: Tensor | None,
        k_norm: Tensor | None,
        cos: Tensor,
        sin: Tensor,
        heads: int,
        kv_heads: int,
        eps: float,
    ) -> tuple[Tensor, ...]:
        ctx.weight_dtype, ctx.has_bias, ctx.eps = weight.dtype, bias is not None, eps
        cast, bias = cast_weight(weight, x.dtype), None if bias is None else bias.to(x.dtype)
        if q_norm is None:
            ctx.save_for_backward(x, cast, cos, sin)
            return split(_project(x, cast, bias, cos, sin, heads, kv_heads), heads, kv_heads)
        packed = linear(x, cast, bias)
        ctx.save_for_backward(x, cast, cos, sin, packed, q_norm, k_norm)
        q, k = qk_norm.forward(packed, q_norm, k_norm, cos, sin, heads, kv_heads, eps)
        return q, k, split(packed, heads, kv_heads)[2]

    @staticmethod
    def backward(ctx: Any, dq: Tensor, dk: Tensor, dv: Tensor) -> tuple[Tensor | None, ...]:
        """Autograd casts each vector's fp32 gradient to that vector's dtype."""
        x, cast, cos, sin, *normed = ctx.saved_tensors
        if normed:
            d_packed, (d_q_norm, d_k_norm) = qk_norm.backward(
                dq, dk, dv, *normed, cos, sin, ctx.eps
            )
        else:
            d_packed, d_q_norm, d_k_norm = _pack(dq, dk, dv, cos, sin), None, None
        d_bias = d_packed.sum((0, 1), dtype=torch.float32) if ctx.has_bias else None
        dx, d_weight = d_packed @ cast, weight_gradient(d_packed, x, ctx.weight_dtype)
        return dx, d_weight, d_bias, d_q_norm, d_k_norm, *[None] * 5


def qkv_rope(
    x: Tensor,
    weight: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    heads: int,
    kv_heads: int,
    bias: Tensor | None = None,
    q_norm: Tensor | None = None,
    k_norm: Tensor | None = None,
    eps: float = 1e-5,
) -> tuple[Tensor, Tensor, Tensor]:
    tensors = x, weight, bias, q_norm, k_norm, cos, sin
    q, k, v = _QkvRope.apply(*tensors, heads, kv_heads, eps)  # type: ignore[no-untyped-call, unused-ignore]
    return q, k, v
