"""`ops.qkv_rope=native`: one product, whose q and k are then rotated where they lie."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from orthotrain import custom_op
from orthotrain_cpu.calling import by_head, call, dense_rows


def _split(packed: Tensor, *heads: int) -> tuple[Tensor, ...]:
    return tuple(packed.unflatten(-1, (sum(heads), -1)).transpose(1, 2).split_with_sizes(heads, 1))


def _rotate(out: Tensor, x: Tensor, cos: Tensor, sin: Tensor, direction: float) -> None:
    x, tables = dense_rows(x), (cos.contiguous(), sin.contiguous())
    call("rotate", by_head(out), by_head(x), *tables, *x.shape[:3], cos.shape[1], direction)


@custom_op("orthotrain_cpu::rotary_projection")
def _project(x: Tensor, weight: Tensor, cos: Tensor, sin: Tensor, turned: int, rest: int) -> Tensor:
    packed = linear(x, weight).contiguous()
    q_and_k, _ = _split(packed, turned, rest)
    _rotate(q_and_k, q_and_k, cos, sin, 1.0)
    return packed


@custom_op("orthotrain_cpu::unrotate_and_pack")
def _pack(dq: Tensor, dk: Tensor, dv: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    packed = _empty_packed(dq, dk)
    q, k, v = _split(packed, dq.shape[1], dk.shape[1], dv.shape[1])
    _rotate(q, dq, cos, sin, -1.0)
    _rotate(k, dk, cos, sin, -1.0)
    v.copy_(dv)
    return packed


@_project.register_fake
def _(x: Tensor, weight: Tensor, *_: Any) -> Tensor:
    return x.new_empty((x.shape[0], x.shape[1], weight.shape[0]))


@_pack.register_fake
def _empty_packed(dq: Tensor, dk: Tensor, *_: Any) -> Tensor:
    return dq.new_empty((dq.shape[0], dq.shape[2], (dq.shape[1] + 2 * dk.shape[1]) * dq.shape[3]))


class _QkvRope(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, cos: Tensor, sin: Tensor, heads: int, kv_heads: int
    ) -> tuple[Tensor, ...]:
        ctx.save_for_backward(x, weight, cos, sin)
        packed = _project(x, weight, cos, sin, heads + kv_heads, kv_heads)
        return _split(packed, heads, kv_heads, kv_heads)

    @staticmethod
    def backward(ctx: Any, dq: Tensor, dk: Tensor, dv: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, cos, sin = ctx.saved_tensors
        d_packed = _pack(dq, dk, dv, cos, sin)
        return d_packed @ weight, d_packed.flatten(0, 1).T @ x.flatten(0, 1), *[None] * 4


def qkv_rope(
    x: Tensor, weight: Tensor, cos: Tensor, sin: Tensor, *, heads: int, kv_heads: int
) -> tuple[Tensor, Tensor, Tensor]:
    inputs = x, weight.float(), cos.float(), sin.float()
    q, k, v = _QkvRope.apply(*inputs, heads, kv_heads)  # type: ignore[no-untyped-call]
    return q, k, v
