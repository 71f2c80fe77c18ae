"""`ops.rmsnorm=fused`."""

from typing import Any

import torch
from torch import Tensor

from orthotrain import custom_op
from orthotrain_triton import norm_kernels


@custom_op("orthotrain_triton::rmsnorm")
def _forward(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float) -> Tensor:
    return norm_kernels.forward(x, weight, eps, bias=bias)[1]


@custom_op("orthotrain_triton::rmsnorm_backward")
def _backward(
    dy: Tensor, x: Tensor, weight: Tensor, bias: bool, eps: float
) -> tuple[Tensor, Tensor]:
    dx, _, sums = norm_kernels.backward(dy, x, weight, eps, bias=bias)
    return dx, sums


@_forward.register_fake
def _(x: Tensor, *_: Any) -> Tensor:
    return x.new_empty(x.shape)


@_backward.register_fake
def _(dy: Tensor, x: Tensor, weight: Tensor, bias: bool, eps: float) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape), x.new_empty((1 + bias, x.shape[-1]), dtype=torch.float32)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, weight, bias, ctx.eps = inputs
    ctx.bias_dtype = None if bias is None else bias.dtype
    ctx.save_for_backward(x, weight)


def _differentiate(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
    x, weight = ctx.saved_tensors
    dx, sums = _backward(dy, x, weight, ctx.bias_dtype is not None, ctx.eps)
    d_bias = None if ctx.bias_dtype is None else sums[1].to(ctx.bias_dtype)
    return dx, sums[0].to(weight.dtype), d_bias, None


_forward.register_autograd(_differentiate, setup_context=_save)


def rmsnorm(x: Tensor, weight: Tensor, bias: Tensor | None = None, *, eps: float = 1e-5) -> Tensor:
    y: Tensor = _forward(x, weight, bias, eps)
    return y
