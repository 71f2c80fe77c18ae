"""`ops.qkv_rope=native`: one product, whose q and k are then rotated in place.

Under QK-norm backward needs the product as it was, so q and k go to a second buffer.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from orthotrain import LowRankSum, custom_op
from orthotrain_cpu.calling import by_head, call, dense_rows

CHUNK = 16  # tokens that add to one share of a norm's gradient


def _split(packed: Tensor, *heads: int) -> tuple[Tensor, ...]:
    return tuple(packed.unflatten(-1, (sum(heads), -1)).transpose(1, 2).split_with_sizes(heads, 1))


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return linear(x, weight, bias) if bias is None or bias.ndim == 1 else linear(x, weight) + bias


def _rotate(out: Tensor, x: Tensor, cos: Tensor, sin: Tensor, direction: float) -> None:
    x, tables = dense_rows(x), (cos.contiguous(), sin.contiguous())
    call("rotate", by_head(out), by_head(x), *tables, *x.shape[:3], cos.shape[1], direction)


@custom_op("orthotrain_cpu::rotary_projection")
def _project(
    x: Tensor, weight: Tensor, bias: Tensor | None, cos: Tensor, sin: Tensor, turned: int, rest: int
) -> Tensor:
    packed = _linear(x, weight, bias).contiguous()
    q_and_k, _ = _split(packed, turned, rest)
    _rotate(q_and_k, q_and_k, cos, sin, 1.0)
    return packed


@custom_op("orthotrain_cpu::norm_and_rotate")
def _norm_and_rotate(x: Tensor, weight: Tensor, cos: Tensor, sin: Tensor, eps: float) -> Tensor:
    x, out = dense_rows(x), _empty_heads(x)
    vectors = weight.contiguous(), cos.contiguous(), sin.contiguous()
    call("norm_and_rotate", by_head(out), by_head(x), *vectors, *x.shape[:3], cos.shape[1], eps)
    return out


def _unrotated(dq: Tensor, dk: Tensor, dv: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    packed = _empty_packed(dq, dk)
    q, k, v = _split(packed, dq.shape[1], dk.shape[1], dv.shape[1])
    _rotate(q, dq, cos, sin, -1.0)
    _rotate(k, dk, cos, sin, -1.0)
    v.copy_(dv)
    return packed


_pack = custom_op("orthotrain_cpu::unrotate_and_pack")(_unrotated)


@custom_op("orthotrain_cpu::norm_and_rotate_backward")
def _pack_through_norms(
    dq: Tensor,
    dk: Tensor,
    dv: Tensor,
    packed: Tensor,
    q_norm: Tensor,
    k_norm: Tensor,
    cos: Tensor,
    sin: Tensor,
    eps: float,
    wanted: list[bool],  # whether each norm's weight takes a gradient
) -> tuple[Tensor, Tensor]:
    """The gradient of `packed`, and those of the two norms' weights as the rows of a matrix."""
    d_packed, (batch, _, tokens, dim) = _unrotated(dq, dk, dv, cos, sin), dq.shape
    d_norms, counts = dq.new_zeros((2, dim)), [x.shape[1] for x in (dq, dk, dv)]
    parts = _split(d_packed, *counts), _split(packed.contiguous(), *counts)
    each = zip((q_norm, k_norm), d_norms, wanted, *parts, strict=False)
    for weight, d_weight, learns, gradient, x in each:
        sums = d_weight, dq.new_zeros((-(-batch * tokens // CHUNK), dim)) if learns else None
        inputs = by_head(x), weight.contiguous()
        call("head_norm_backward", by_head(gradient), *sums, *inputs, *x.shape, CHUNK, eps)
    return d_packed, d_norms


@_norm_and_rotate.register_fake
def _empty_heads(x: Tensor, *_: Any) -> Tensor:
    batch, heads, tokens, dim = x.shape
    return x.new_empty((batch, tokens, heads, dim)).transpose(1, 2)


@_pack_through_norms.register_fake
def _(dq: Tensor, dk: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return _empty_packed(dq, dk), dq.new_empty((2, dq.shape[3]))


@_project.register_fake
def _(x: Tensor, weight: Tensor, *_: Any) -> Tensor:
    return x.new_empty((x.shape[0], x.shape[1], weight.shape[0]))


@_pack.register_fake
def _empty_packed(dq: Tensor, dk: Tensor, *_: Any) -> Tensor:
    return dq.new_empty((dq.shape[0], dq.shape[2], (dq.shape[1] + 2 * dk.shape[1]) * dq.shape[3]))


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
        ctx.bias_shape, ctx.eps = None if bias is None else bias.shape, eps
        if q_norm is None:
            ctx.save_for_backward(x, weight, cos, sin)
            packed = _project(x, weight, bias, cos, sin, heads + kv_heads, kv_heads)
            return _split(packed, heads, kv_heads, kv_heads)
        packed = _linear(x, weight, bias)
        ctx.save_for_backward(x, weight, cos, sin, packed, q_norm, k_norm)
        q, k, v = _split(packed, heads, kv_heads, kv_heads)
        q, k = (
            _norm_and_rotate(q, q_norm, cos, sin, eps),
            _norm_and_rotate(k, k_norm, cos, sin, eps),
        )
        return q, k, v

    @staticmethod
    def backward(ctx: Any, dq: Tensor, dk: Tensor, dv: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, cos, sin, *normed = ctx.saved_tensors
        for_x, for_weight, for_bias, for_q, for_k = ctx.needs_input_grad[:5]
        if normed:
            d_packed, d_norms = _pack_through_norms(
                dq, dk, dv, *normed, cos, sin, ctx.eps, [for_q, for_k]
            )
            d_q_norm, d_k_norm = d_norms[0] if for_q else None, d_norms[1] if for_k else None
        else:
            d_packed, d_q_norm, d_k_norm = _pack(dq, dk, dv, cos, sin), None, None
        d_bias = d_packed.sum_to_size(ctx.bias_shape) if for_bias else None
        d_weight = d_packed.flatten(0, 1).T @ x.flatten(0, 1) if for_weight else None
        dx = d_packed @ weight if for_x else None
        return dx, d_weight, d_bias, d_q_norm, d_k_norm, *[None] * 5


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
    if isinstance(weight, LowRankSum):  # its term is a bias that differs from token to token
        term = weight.term_times(x)
        weight, bias = weight.base, term if bias is None else term + bias
    floats = [w if w is None else w.float() for w in (weight, bias, q_norm, k_norm, cos, sin)]
    q, k, v = _QkvRope.apply(x, *floats, heads, kv_heads, eps)  # type: ignore[no-untyped-call, unused-ignore]
    return q, k, v
