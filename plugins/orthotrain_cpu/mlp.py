"""`ops.mlp=native`: a merged product, and one pass for SwiGLU each way."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from orthotrain import custom_op
from orthotrain_cpu.calling import call


@custom_op("orthotrain_cpu::swiglu")
def _activate(projected: Tensor) -> Tensor:
    hidden = _empty_hidden(projected)
    call("swiglu", hidden, projected.contiguous(), *hidden.shape)
    return hidden


@custom_op("orthotrain_cpu::swiglu_backward")
def _through_down(dy: Tensor, down: Tensor, projected: Tensor) -> tuple[Tensor, Tensor]:
    """The gradients of `projected` and `down`. SwiGLU's output is written over its own gradient."""
    hidden, d_projected = (dy @ down).contiguous(), projected.new_empty(projected.shape)
    call("swiglu_backward", d_projected, hidden, projected.contiguous(), *hidden.shape)
    return d_projected, dy.T @ hidden


@_activate.register_fake
def _empty_hidden(projected: Tensor) -> Tensor:
    return projected.new_empty((projected.shape[0], projected.shape[1] // 2))


@_through_down.register_fake
def _(dy: Tensor, down: Tensor, projected: Tensor) -> tuple[Tensor, Tensor]:
    return projected.new_empty(projected.shape), down.new_empty(down.shape)


class _Mlp(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
        rows = x.reshape(-1, x.shape[-1])
        projected = linear(rows, gate_up)  # (rows, 2 · hidden)
        ctx.save_for_backward(rows, projected, gate_up, down)
        return linear(_activate(projected).view(*x.shape[:-1], down.shape[1]), down)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        rows, projected, gate_up, down = ctx.saved_tensors
        d_projected, d_down = _through_down(dy.reshape(len(rows), len(down)), down, projected)
        return (d_projected @ gate_up).view(dy.shape), d_projected.T @ rows, d_down


def mlp(x: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
    y: Tensor = _Mlp.apply(x, gate_up.float(), down.float())  # type: ignore[no-untyped-call]
    return y
