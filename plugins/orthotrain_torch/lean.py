"""`lean`: RMSNorm and two fusions for the CPU, with their backward passes written out.

Autograd's own would make more passes over memory, and a copy to join each split.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear, silu

from orthotrain import Implementation


class _RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        length = torch.linalg.vector_norm(x, dim=-1, keepdim=True)
        inverse_rms = torch.rsqrt(length * length / len(weight) + eps)
        normed = x * inverse_rms
        ctx.save_for_backward(normed, inverse_rms, weight)
        y: Tensor = normed * weight
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, Tensor, None]:
        normed, inverse_rms, weight = ctx.saved_tensors
        product = dy * normed
        along = (product @ weight)[..., None] / -len(weight)
        dx = (dy * weight).addcmul_(normed, along).mul_(inverse_rms)
        return dx, product.reshape(-1, len(weight)).sum(0), None


def rmsnorm(x: Tensor, weight: Tensor, bias: Tensor | None = None, *, eps: float = 1e-5) -> Tensor:
    y: Tensor = _RmsNorm.apply(x, weight, eps)
    return y if bias is None else y + bias


def _turned(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """RoPE on (batch, tokens, heads, dim). Tables as wide as a token keep the inner loops long."""
    cos, sin = (
        torch.cat(halves, -1)[:, None].repeat(1, x.shape[2], 1)
        for halves in ((cos, cos), (-sin, sin))
    )
    return x.unflatten(-1, (2, -1)).flip(-2).flatten(-2).mul_(sin).addcmul_(x, cos)


class _QkvRope(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, cos: Tensor, sin: Tensor, heads: int, kv_heads: int
    ) -> tuple[Tensor, ...]:
        ctx.save_for_backward(x, weight, cos, sin)
        dim = 2 * cos.shape[1]
        ctx.sizes = [heads * dim, kv_heads * dim, kv_heads * dim]
        q, k, v = (linear(x, w).unflatten(-1, (-1, dim)) for w in weight.split(ctx.sizes))
        return tuple(y.transpose(1, 2) for y in (_turned(q, cos, sin), _turned(k, cos, sin), v))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, cos, sin = ctx.saved_tensors
        dq, dk, dv = (grad.transpose(1, 2) for grad in grads)
        parts = _turned(dq, cos, -sin), _turned(dk, cos, -sin), dv
        rows = [part.flatten(2).flatten(0, 1) for part in parts]
        return *_through_projections(x, weight.split(ctx.sizes), rows), *[None] * 4


def qkv_rope(
    x: Tensor, weight: Tensor, cos: Tensor, sin: Tensor, *, heads: int, kv_heads: int
) -> tuple[Tensor, Tensor, Tensor]:
    q, k, v = _QkvRope.apply(x, weight, cos, sin, heads, kv_heads)
    return q, k, v


class _Mlp(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
        gate, up = (linear(x.reshape(-1, len(down)), w) for w in gate_up.chunk(2))
        hidden = silu(gate).mul_(up)
        ctx.save_for_backward(x, gate, up, gate_up, down)
        return linear(hidden.view(*x.shape[:-1], down.shape[1]), down)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        x, gate, up, gate_up, down = ctx.saved_tensors
        dy = dy.reshape(-1, len(down))
        activated = silu(gate)
        d_down, d_hidden = dy.T @ (activated * up), dy @ down
        d_up = activated.mul_(d_hidden)
        d_gate = torch.ops.aten.silu_backward(d_hidden.mul_(up), gate)
        return *_through_projections(x, gate_up.chunk(2), [d_gate, d_up]), d_down


def mlp(x: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
    y: Tensor = _Mlp.apply(x, gate_up, down)
    return y


def _through_projections(
    x: Tensor, weights: tuple[Tensor, ...], grads: list[Tensor]
) -> tuple[Tensor, Tensor]:
    """The gradients of x and of the stacked weights, given that of each x wᵀ as a matrix."""
    dx = grads[0] @ weights[0]
    for grad, weight in zip(grads[1:], weights[1:], strict=True):
        dx.addmm_(grad, weight)
    rows = x.reshape(dx.shape)
    return dx.view(x.shape), torch.cat([grad.T @ rows for grad in grads])


_lean = partial(
    Implementation,
    devices=("cpu",),
    dtypes=(torch.float32,),
    priority=10,
    description="plain PyTorch, with backward written out",
)
IMPLEMENTATIONS = [_lean(f.__name__, "lean", f) for f in (rmsnorm, qkv_rope, mlp)]
