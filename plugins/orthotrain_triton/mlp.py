"""`ops.mlp=fused`: the activation's output isn't kept, since backward computes it again."""

from typing import Any

import torch
from torch import Tensor

from orthotrain import LowRankSum, custom_op
from orthotrain_triton import activations
from orthotrain_triton.hopper import MIN_WIDTH
from orthotrain_triton.hopper.compilers import suits_gluon
from orthotrain_triton.products import as_rows
from orthotrain_triton.projection import Plan, against, multiply, narrow, prepare, through, unpack


@custom_op("orthotrain_triton::activation")
def _activate(projected: Tensor, width: int, activation: str) -> Tensor:
    return activations.forward(activation, *projected.split(width, -1))


@custom_op("orthotrain_triton::activation_backward")
def _differentiate(
    d_hidden: Tensor, projected: Tensor, activation: str, again: bool
) -> tuple[Tensor, Tensor]:
    """The gradient of `projected`, and the activation's output if it is wanted `again`."""
    hidden = d_hidden.new_empty(d_hidden.shape if again else 0)
    inputs = projected.split(d_hidden.shape[-1], -1)
    return activations.backward(activation, d_hidden, *inputs, y=hidden if again else None), hidden


# Selective recompute keeps this op's results, because its name has "projection" in it.
@custom_op("orthotrain_triton::mlp_projections")
def _forward_on_hopper(
    x: Tensor,
    gate_up: Tensor,
    thin: Tensor | None,
    b: Tensor | None,
    down: Tensor,
    down_a: Tensor | None,
    down_b: Tensor | None,
    activation: str,
) -> tuple[Tensor, Tensor, Tensor]:
    """The output, `projected`, and down's `thin`, which is empty if it has no low-rank term."""
    from orthotrain_triton.hopper.mlp import project_and_activate

    projected, hidden = project_and_activate(x, gate_up, thin, b, activation)
    down_thin = narrow(hidden, down_a)
    y = multiply(hidden, down, down_thin, down_b)
    return y, projected, x.new_empty(0) if down_thin is None else down_thin


@_activate.register_fake
def _(projected: Tensor, width: int, activation: str) -> Tensor:
    return projected.new_empty((*projected.shape[:-1], width))


@_differentiate.register_fake
def _(d_hidden: Tensor, projected: Tensor, activation: str, again: bool) -> tuple[Tensor, Tensor]:
    return projected.new_empty(projected.shape), d_hidden.new_empty(d_hidden.shape if again else 0)


@_forward_on_hopper.register_fake
def _(x: Tensor, gate_up: Tensor, *others: Any) -> tuple[Tensor, Tensor, Tensor]:
    rows, down_a = x.shape[:-1], others[3]
    thin = x.new_empty(0 if down_a is None else (*rows, down_a.shape[0]))
    return x.new_empty(x.shape), x.new_empty((*rows, gate_up.shape[0])), thin


def _suits_hopper(activation: str, x: Tensor, *others: Tensor | None) -> bool:
    """Hopper's product takes a gated activation, and dense tensors whose rows are aligned."""
    if torch.compiler.is_compiling():  # it can't see where a tensor starts
        return False
    tensors = [one for one in (x, *others) if one is not None]
    fits = activation != "relu2" and x.shape[-1] >= MIN_WIDTH
    fits = fits and all(one.is_contiguous() for one in tensors)
    return fits and suits_gluon("mlp", *map(as_rows, tensors))


class _Mlp(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, activation: str, up_plan: Plan, down_plan: Plan, *parts: Any
    ) -> Tensor:
        ctx.activation, ctx.up_plan, ctx.down_plan = activation, up_plan, down_plan
        gate_up, a, b = prepare(parts[:3], up_plan, x.dtype)
        down, down_a, down_b = prepare(parts[3:], down_plan, x.dtype)
        thin = narrow(x, a)
        y: Tensor
        if _suits_hopper(activation, x, gate_up, thin, b, down):  # outputs' rows are like down's
            operands = x, gate_up, thin, b, down, down_a, down_b
            y, projected, down_thin = _forward_on_hopper(*operands, activation)
        else:
            projected = multiply(x, gate_up, thin, b)
            hidden = _activate(projected, down.shape[1], activation)
            down_thin = narrow(hidden, down_a)
            y = multiply(hidden, down, down_thin, down_b)
        kept = x if up_plan.needs_input else None
        ctx.save_for_backward(kept, projected, thin, down_thin, gate_up, a, b, down, down_a, down_b)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, projected, thin, down_thin, *parts = ctx.saved_tensors
        up_plan, down_plan, wanted = ctx.up_plan, ctx.down_plan, ctx.needs_input_grad[0]
        d_hidden, d_thin, d_down_b = through(dy, tuple(parts[3:]), down_thin, down_plan)
        d_projected, hidden = _differentiate(
            d_hidden, projected, ctx.activation, down_plan.needs_input
        )
        del d_hidden
        d_down = against(dy, d_thin, hidden, down_plan)
        dx, d_thin, d_b = through(d_projected, tuple(parts[:3]), thin, up_plan, wanted)
        d_gate_up = against(d_projected, d_thin, x, up_plan)
        return dx, None, None, None, *d_gate_up, d_b, *d_down, d_down_b


def mlp(
    x: Tensor,
    gate_up: Tensor | LowRankSum,
    down: Tensor | LowRankSum,
    *,
    activation: str = "swiglu",
) -> Tensor:
    (up_parts, up_plan), (down_parts, down_plan) = unpack(gate_up), unpack(down)
    y: Tensor = _Mlp.apply(x, activation, up_plan, down_plan, *up_parts, *down_parts)  # type: ignore[no-untyped-call, unused-ignore]
    return y
