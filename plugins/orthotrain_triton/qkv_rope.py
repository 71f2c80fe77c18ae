"""`ops.qkv_rope=fused`: q, k and v stay in the one buffer that their projection wrote.

Under QK-norm backward needs that buffer as it was, so q and k go to a second one.
"""

from typing import Any

import torch
from torch import Tensor

from orthotrain import LowRankSum, custom_op
from orthotrain_triton import qk_norm
from orthotrain_triton.products import as_leaf
from orthotrain_triton.projection import (
    Plan,
    backward_with_x,
    backward_without_x,
    multiply,
    prepare,
    thin_of,
    unpack,
)
from orthotrain_triton.qk_norm import split
from orthotrain_triton.rope import turn


@custom_op("orthotrain_triton::rotary_projection")
def _project(
    x: Tensor,
    weight: Tensor,
    thin: Tensor | None,
    b: Tensor | None,
    bias: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    heads: int,
    kv_heads: int,
) -> Tensor:
    packed = multiply(x, weight, thin, b, bias).contiguous()
    q, k, _ = split(packed, heads, kv_heads)
    turn((q, k), (q, k), cos, sin, 1.0)
    return packed


@custom_op("orthotrain_triton::rotate_and_pack")
def pack(q: Tensor, k: Tensor, v: Tensor, cos: Tensor, sin: Tensor, direction: float) -> Tensor:
    packed = _empty_packed(q, k)
    turn((q, k, v), split(packed, q.shape[1], k.shape[1]), cos, sin, direction)
    return packed


@_project.register_fake
def _(x: Tensor, weight: Tensor, *_: Any) -> Tensor:
    return x.new_empty((*x.shape[:2], weight.shape[0]))


@pack.register_fake
def _empty_packed(dq: Tensor, dk: Tensor, *_: Any) -> Tensor:
    batch, heads, tokens, dim = dq.shape
    return dq.new_empty((batch, tokens, (heads + 2 * dk.shape[1]) * dim))


class _QkvRope(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        a: Tensor | None,
        b: Tensor | None,
        bias: Tensor | None,
        q_norm: Tensor | None,
        k_norm: Tensor | None,
        cos: Tensor,
        sin: Tensor,
        heads: int,
        kv_heads: int,
        eps: float,
        plan: Plan,
    ) -> tuple[Tensor, ...]:
        ctx.plan, ctx.eps, ctx.norms = plan, eps, [as_leaf(q_norm), as_leaf(k_norm)]
        weight, a, b = prepare((weight, a, b), plan, x.dtype)
        thin, bias = thin_of(x, a), None if bias is None else bias.to(x.dtype)
        saved = x if plan.needs_input else None, thin, weight, a, b, cos, sin
        if q_norm is None:
            ctx.save_for_backward(*saved)
            packed = _project(x, weight, thin, b, bias, cos, sin, heads, kv_heads)
            return split(packed, heads, kv_heads)
        packed = multiply(x, weight, thin, b, bias)
        ctx.save_for_backward(*saved, packed, q_norm, k_norm)
        q, k = qk_norm.forward(packed, q_norm, k_norm, cos, sin, heads, kv_heads, eps)
        return q, k, split(packed, heads, kv_heads)[2]

    @staticmethod
    def backward(ctx: Any, dq: Tensor, dk: Tensor, dv: Tensor) -> tuple[Tensor | None, ...]:
        """Autograd casts each vector's fp32 gradient to that vector's dtype."""
        x, thin, weight, a, b, cos, sin, *normed = ctx.saved_tensors
        for_x, _, _, _, for_bias, for_q, for_k = ctx.needs_input_grad[:7]
        if normed:
            d_packed, d_norms = qk_norm.backward(
                dq, dk, dv, *normed, cos, sin, ctx.eps, for_q or for_k, leaves=ctx.norms
            )
            d_q_norm, d_k_norm = d_norms[0] if for_q else None, d_norms[1] if for_k else None
        else:
            d_packed, d_q_norm, d_k_norm = pack(dq, dk, dv, cos, sin, -1.0), None, None
        d_bias = d_packed.sum((0, 1), dtype=torch.float32) if for_bias else None
        dx, d_thin, d_b = backward_without_x(d_packed, (weight, a, b), thin, ctx.plan, for_x)
        d_weight, d_a = backward_with_x(d_packed, d_thin, x, ctx.plan)
        return dx, d_weight, d_a, d_b, d_bias, d_q_norm, d_k_norm, *[None] * 6


def qkv_rope(
    x: Tensor,
    weight: Tensor | LowRankSum,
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
    parts, plan = unpack(weight)
    tensors = x, *parts, bias, q_norm, k_norm, cos, sin
    q, k, v = _QkvRope.apply(*tensors, heads, kv_heads, eps, plan)  # type: ignore[no-untyped-call, unused-ignore]
    return q, k, v
