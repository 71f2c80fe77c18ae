"""`ops.mlp=fused`: the activation's output isn't kept, since backward computes it again."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from orthotrain import cast_weight, custom_op
from orthotrain_triton import activations
from orthotrain_triton.products import weight_gradient


@custom_op("orthotrain_triton::activation")
def _activate(projected: Tensor, width: int, activation: str) -> Tensor:
    return activations.forward(activation, *projected.split(width, -1))


@custom_op("orthotrain_triton::activation_backward")
def _differentiate(d_hidden: Tensor, projected: Tensor, activation: str) -> tuple[Tensor, Tensor]:
    """The gradient of `projected`, and the activation's output."""
    hidden, inputs = d_hidden.new_empty(d_hidden.shape), projected.split(d_hidden.shape[-1], -1)
    return activations.backward(activation, d_hidden, *inputs, y=hidden), hidden


@_activate.register_fake
def _(projected: Tensor, width: int, activation: str) -> Tensor:
    return projected.new_empty((*projected.shape[:-1], width))


@_differentiate.register_fake
def _(d_hidden: Tensor, projected: Tensor, activation: str) -> tuple[Tensor, Tensor]:
    return projected.new_empty(projected.shape), d_hidden.new_empty(d_hidden.shape)


class _Mlp(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, gate_up: Tensor, down: Tensor, activation: str) -> Tensor:
        ctx.gate_up_dtype, ctx.down_dtype, ctx.activation = gate_up.dtype, down.dtype, activation
        gate_up, down = cast_weight(gate_up, x.dtype), cast_weight(down, x.dtype)
        projected = linear(x, gate_up)
        ctx.save_for_backward(x, projected, gate_up, down)
        return linear(_activate(projected, down.shape[1], activation), down)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        x, projected, gate_up, down = ctx.saved_tensors
        d_projected, hidden = _differentiate(dy @ down, projected, ctx.activation)
        d_down = weight_gradient(dy, hidden, ctx.down_dtype)
        dx = d_projected @ gate_up
        return dx, weight_gradient(d_projected, x, ctx.gate_up_dtype), d_down, None


def mlp(x: Tensor, gate_up: Tensor, down: Tensor, *, activation: str = "swiglu") -> Tensor:
    y: Tensor = _Mlp.apply(x, gate_up, down, activation)  # type: ignore[no-untyped-call]
    return y
