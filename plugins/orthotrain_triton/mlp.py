"""`ops.mlp=fused`: SwiGLU's output isn't kept, since its backward kernel can write it again."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from orthotrain_triton import swiglu
from orthotrain_triton.products import weight_gradient


class _Mlp(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
        ctx.gate_up_dtype, ctx.down_dtype = gate_up.dtype, down.dtype
        gate_up, down = gate_up.to(x.dtype), down.to(x.dtype)
        projected = linear(x, gate_up)
        ctx.save_for_backward(x, projected, gate_up, down)
        return linear(swiglu.forward(*projected.chunk(2, dim=-1)), down)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        x, projected, gate_up, down = ctx.saved_tensors
        d_projected, hidden = swiglu.backward(dy @ down, *projected.chunk(2, dim=-1), True)
        d_down = weight_gradient(dy, hidden, ctx.down_dtype)
        return d_projected @ gate_up, weight_gradient(d_projected, x, ctx.gate_up_dtype), d_down


def mlp(x: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
    y: Tensor = _Mlp.apply(x, gate_up, down)  # type: ignore[no-untyped-call]
    return y
