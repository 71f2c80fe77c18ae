"""`ops.mlp=native`: one product for gate and up, and one pass for the activation."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from orthotrain import custom_op
from orthotrain_cpu.calling import call


@custom_op("orthotrain_cpu::activation")
def _activate(projected: Tensor, width: int, activation: str) -> Tensor:
    hidden = _empty_hidden(projected, width)
    call(activation, hidden, projected.contiguous(), *hidden.shape)
    return hidden


@custom_op("orthotrain_cpu::activation_backward")
def _through_down(
    dy: Tensor, down: Tensor, projected: Tensor, activation: str
) -> tuple[Tensor, Tensor]:
    """The gradients of `projected` and `down`. The activation overwrites its own gradient."""
    hidden, d_projected = (dy @ down).contiguous(), projected.new_empty(projected.shape)
    call(f"{activation}_backward", d_projected, hidden, projected.contiguous(), *hidden.shape)
    return d_projected, dy.T @ hidden


@_activate.register_fake
def _empty_hidden(projected: Tensor, width: int, *_: str) -> Tensor:
    return projected.new_empty((projected.shape[0], width))


@_through_down.register_fake
def _(dy: Tensor, down: Tensor, projected: Tensor, activation: str) -> tuple[Tensor, Tensor]:
    return projected.new_empty(projected.shape), down.new_empty(down.shape)


class _Mlp(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, gate_up: Tensor, down: Tensor, activation: str) -> Tensor:
        rows, width, ctx.activation = x.reshape(-1, x.shape[-1]), down.shape[1], activation
        projected = linear(rows, gate_up)
        ctx.save_for_backward(rows, projected, gate_up, down)
        return linear(_activate(projected, width, activation).view(*x.shape[:-1], width), down)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        rows, projected, gate_up, down = ctx.saved_tensors
        d_rows = dy.reshape(len(rows), len(down))
        d_projected, d_down = _through_down(d_rows, down, projected, ctx.activation)
        return (d_projected @ gate_up).view(dy.shape), d_projected.T @ rows, d_down, None


def mlp(x: Tensor, gate_up: Tensor, down: Tensor, *, activation: str = "swiglu") -> Tensor:
    weights = gate_up.float(), down.float()
    y: Tensor = _Mlp.apply(x, *weights, activation)  # type: ignore[no-untyped-call, unused-ignore]
    return y
