"""`ops.mlp=fused`: only one of the activation's input and output is kept for backward."""

from typing import Any

import torch
from torch import Tensor

from orthotrain import LowRankSum, custom_op
from orthotrain_triton import activations
from orthotrain_triton.hopper import MIN_WIDTH
from orthotrain_triton.hopper.compilers import suits_gluon
from orthotrain_triton.launching import suits_tma
from orthotrain_triton.products import as_rows
from orthotrain_triton.projection import (
    Plan,
    backward_with_x,
    backward_without_x,
    multiply,
    prepare,
    thin_of,
    unpack,
)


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
    down_thin = thin_of(hidden, down_a)
    y = multiply(hidden, down, down_thin, down_b)
    return y, projected, x.new_empty(0) if down_thin is None else down_thin


@custom_op("orthotrain_triton::relu2_projection")
def _relu2(x: Tensor, up: Tensor) -> Tensor:
    from orthotrain_triton.hopper import relu2

    return relu2.forward(x, up)


@custom_op("orthotrain_triton::relu2_backward")
def _relu2_backward(dy: Tensor, down: Tensor, hidden: Tensor) -> Tensor:
    from orthotrain_triton.hopper import relu2

    if not suits_tma(dy := as_rows(dy)):
        dy = dy.clone(memory_format=torch.contiguous_format)
    return relu2.backward(dy, down, hidden)


@_relu2.register_fake
def _(x: Tensor, up: Tensor) -> Tensor:
    return x.new_empty((*x.shape[:-1], up.shape[0]))


@_relu2_backward.register_fake
def _(dy: Tensor, down: Tensor, hidden: Tensor) -> Tensor:
    return hidden.new_empty(hidden.shape)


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


def _suits_hopper(x: Tensor, *others: Tensor | None) -> bool:
    """Hopper's products take dense tensors whose rows are aligned."""
    if torch.compiler.is_compiling():  # it can't see where a tensor starts
        return False
    tensors = [one for one in (x, *others) if one is not None]
    fits = x.shape[-1] >= MIN_WIDTH and all(one.is_contiguous() for one in tensors)
    return fits and suits_gluon("mlp", *map(as_rows, tensors))


class _Mlp(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, activation: str, up_plan: Plan, down_plan: Plan, *parts: Any
    ) -> Tensor:
        ctx.activation, ctx.up_plan, ctx.down_plan = activation, up_plan, down_plan
        gate_up, a, b = prepare(parts[:3], up_plan, x.dtype)
        down, down_a, down_b = prepare(parts[3:], down_plan, x.dtype)
        thin = thin_of(x, a)
        y: Tensor
        gated = activation != "relu2"
        served = gated or (a is None and down_a is None and x.dtype == torch.bfloat16)
        # The rows of the outputs are like down's.
        on_hopper = served and _suits_hopper(x, gate_up, thin, b, down)
        ctx.keeps_hidden = on_hopper and not gated
        if ctx.keeps_hidden:
            inner, down_thin = _relu2(x, gate_up), None
            y = multiply(inner, down, None, None)
        elif on_hopper:
            operands = x, gate_up, thin, b, down, down_a, down_b
            y, inner, down_thin = _forward_on_hopper(*operands, activation)
        else:
            inner = multiply(x, gate_up, thin, b)
            hidden = _activate(inner, down.shape[1], activation)
            down_thin = thin_of(hidden, down_a)
            y = multiply(hidden, down, down_thin, down_b)
        kept = x if up_plan.needs_input else None
        ctx.save_for_backward(kept, inner, thin, down_thin, gate_up, a, b, down, down_a, down_b)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, inner, thin, down_thin, *parts = ctx.saved_tensors
        up_plan, down_plan, wanted = ctx.up_plan, ctx.down_plan, ctx.needs_input_grad[0]
        if ctx.keeps_hidden:
            hidden, d_thin, d_down_b = inner, None, None
            d_projected = _relu2_backward(dy, parts[3], hidden)
        else:
            d_hidden, d_thin, d_down_b = backward_without_x(
                dy, tuple(parts[3:]), down_thin, down_plan
            )
            d_projected, hidden = _differentiate(
                d_hidden, inner, ctx.activation, down_plan.needs_input
            )
            del d_hidden
        d_down = backward_with_x(dy, d_thin, hidden, down_plan)
        dx, d_thin, d_b = backward_without_x(d_projected, tuple(parts[:3]), thin, up_plan, wanted)
        d_gate_up = backward_with_x(d_projected, d_thin, x, up_plan)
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
