"""`ops.mlp=native`: one product for gate and up, and one pass for the activation."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from orthotrain import LowRankSum, custom_op
from orthotrain_cpu.calling import call


@custom_op("orthotrain_cpu::activation")
def _activate(projected: Tensor, width: int, activation: str) -> Tensor:
    hidden = _empty_hidden(projected, width)
    call(activation, hidden, projected.contiguous(), *hidden.shape)
    return hidden


@custom_op("orthotrain_cpu::activation_backward")
def _through_down(
    dy: Tensor, down: Tensor, term: Tensor | None, projected: Tensor, activation: str
) -> tuple[Tensor, Tensor]:
    """The gradient of `projected`, and the activation, which overwrites its own gradient."""
    hidden, d_projected = (dy @ down).contiguous(), projected.new_empty(projected.shape)
    if term is not None:
        hidden += term
    call(f"{activation}_backward", d_projected, hidden, projected.contiguous(), *hidden.shape)
    return d_projected, hidden


@_activate.register_fake
def _empty_hidden(projected: Tensor, width: int, *_: str) -> Tensor:
    return projected.new_empty((projected.shape[0], width))


@_through_down.register_fake
def _(dy: Tensor, down: Tensor, _: Any, projected: Tensor, *rest: str) -> tuple[Tensor, Tensor]:
    return projected.new_empty(projected.shape), _empty_hidden(projected, down.shape[1])


class _ActivateAndProject(torch.autograd.Function):
    """`a` and `b` are those of down's low-rank term, with b spread out."""

    @staticmethod
    def forward(
        ctx: Any, projected: Tensor, activation: str, down: Tensor, a: Any, b: Any
    ) -> Tensor:
        hidden, ctx.activation = _activate(projected, down.shape[1], activation), activation
        thin = None if a is None else linear(hidden, a)
        ctx.save_for_backward(projected, down, a, b, thin)
        return linear(hidden, down) if thin is None else linear(hidden, down) + linear(thin, b)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        projected, down, a, b, thin = ctx.saved_tensors
        d_thin = None if a is None else dy @ b
        term = None if d_thin is None else d_thin @ a
        d_projected, hidden = _through_down(dy, down, term, projected, ctx.activation)
        pairs: Any = zip(((dy, hidden), (d_thin, hidden), (dy, thin)), ctx.needs_input_grad[2:])  # noqa: B905
        return d_projected, None, *(grad.T @ x if wanted else None for (grad, x), wanted in pairs)


def mlp(
    x: Tensor,
    gate_up: Tensor | LowRankSum,
    down: Tensor | LowRankSum,
    *,
    activation: str = "swiglu",
) -> Tensor:
    rows = x.reshape(-1, x.shape[-1])
    if isinstance(gate_up, LowRankSum):
        projected = linear(rows, gate_up.base) + gate_up.term_times(rows)
    else:
        projected = linear(rows, gate_up)
    parts = (
        (down.base, down.a, down.spread()) if isinstance(down, LowRankSum) else (down, None, None)
    )
    y: Tensor = _ActivateAndProject.apply(projected, activation, *parts)  # type: ignore[no-untyped-call, unused-ignore]
    return y.view(x.shape)
