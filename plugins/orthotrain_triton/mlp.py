"""`ops.mlp=fused`: the activation's output isn't kept, since backward computes it again."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from orthotrain import cast_weight, custom_op
from orthotrain_triton import activations
from orthotrain_triton.hopper.compilers import suits_gluon
from orthotrain_triton.products import as_rows, weight_gradient

# Hopper has a product with the activation inside it. A narrower model's run is usually too short to
# win back the seconds that it takes to compile.
HOPPER_MIN_WIDTH = 512


@custom_op("orthotrain_triton::activation")
def _activate(projected: Tensor, width: int, activation: str) -> Tensor:
    return activations.forward(activation, *projected.split(width, -1))


@custom_op("orthotrain_triton::activation_backward")
def _differentiate(d_hidden: Tensor, projected: Tensor, activation: str) -> tuple[Tensor, Tensor]:
    """The gradient of `projected`, and the activation's output."""
    hidden, inputs = d_hidden.new_empty(d_hidden.shape), projected.split(d_hidden.shape[-1], -1)
    return activations.backward(activation, d_hidden, *inputs, y=hidden), hidden


# Selective recompute keeps this op's results, because its name has "projection" in it.
@custom_op("orthotrain_triton::mlp_projections")
def _forward_on_hopper(
    x: Tensor, gate_up: Tensor, down: Tensor, activation: str
) -> tuple[Tensor, Tensor]:
    """The output, and `projected`."""
    from orthotrain_triton.hopper.mlp import project_and_activate

    projected, hidden = project_and_activate(x, gate_up, activation)
    return linear(hidden, down), projected


@_activate.register_fake
def _(projected: Tensor, width: int, activation: str) -> Tensor:
    return projected.new_empty((*projected.shape[:-1], width))


@_differentiate.register_fake
def _(d_hidden: Tensor, projected: Tensor, activation: str) -> tuple[Tensor, Tensor]:
    return projected.new_empty(projected.shape), d_hidden.new_empty(d_hidden.shape)


@_forward_on_hopper.register_fake
def _(x: Tensor, gate_up: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape), x.new_empty((*x.shape[:-1], gate_up.shape[0]))


def _suits_hopper(x: Tensor, gate_up: Tensor, down: Tensor, activation: str) -> bool:
    """Hopper's product takes a gated activation, and dense tensors whose rows are aligned."""
    if torch.compiler.is_compiling():  # it can't see where a tensor starts
        return False
    fits = activation != "relu2" and x.shape[-1] >= HOPPER_MIN_WIDTH
    fits = fits and all(one.is_contiguous() for one in (x, gate_up, down))
    # The outputs' rows are like down's.
    return fits and suits_gluon("mlp", as_rows(x), gate_up, down)


class _Mlp(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, gate_up: Tensor, down: Tensor, activation: str) -> Tensor:
        ctx.gate_up_dtype, ctx.down_dtype, ctx.activation = gate_up.dtype, down.dtype, activation
        gate_up, down = cast_weight(gate_up, x.dtype), cast_weight(down, x.dtype)
        y: Tensor
        if _suits_hopper(x, gate_up, down, activation):
            y, projected = _forward_on_hopper(x, gate_up, down, activation)
        else:
            projected = linear(x, gate_up)
            y = linear(_activate(projected, down.shape[1], activation), down)
        ctx.save_for_backward(x, projected, gate_up, down)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        x, projected, gate_up, down = ctx.saved_tensors
        d_projected, hidden = _differentiate(dy @ down, projected, ctx.activation)
        d_down = weight_gradient(dy, hidden, ctx.down_dtype)
        dx = d_projected @ gate_up
        return dx, weight_gradient(d_projected, x, ctx.gate_up_dtype), d_down, None


def mlp(x: Tensor, gate_up: Tensor, down: Tensor, *, activation: str = "swiglu") -> Tensor:
    y: Tensor = _Mlp.apply(x, gate_up, down, activation)  # type: ignore[no-untyped-call, unused-ignore]
    return y
