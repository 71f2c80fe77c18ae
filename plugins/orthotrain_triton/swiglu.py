"""`ops.swiglu=fused`."""

from typing import Any

from torch import Tensor

from orthotrain import custom_op
from orthotrain_triton import activations


@custom_op("orthotrain_triton::swiglu")
def _forward(gate: Tensor, up: Tensor) -> Tensor:
    return activations.forward("swiglu", gate, up)


@custom_op("orthotrain_triton::swiglu_backward")
def _backward(dy: Tensor, gate: Tensor, up: Tensor) -> Tensor:
    return activations.backward("swiglu", dy, gate, up)


@_forward.register_fake
def _(gate: Tensor, up: Tensor) -> Tensor:
    return gate.new_empty(gate.shape)


@_backward.register_fake
def _(dy: Tensor, gate: Tensor, up: Tensor) -> Tensor:
    return dy.new_empty((*dy.shape[:-1], 2 * dy.shape[-1]))


def _save(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


def _differentiate(ctx: Any, dy: Tensor) -> tuple[Tensor, Tensor]:
    d_gate_up, width = _backward(dy, *ctx.saved_tensors), dy.shape[-1]
    return d_gate_up[..., :width], d_gate_up[..., width:]


_forward.register_autograd(_differentiate, setup_context=_save)


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    y: Tensor = _forward(gate, up)
    return y
