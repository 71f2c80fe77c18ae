"""`ops.add_norm=fused`: dropout, residual add and RMSNorm in one pass, forward and backward."""

from typing import Any

import torch
from torch import Tensor

from orthotrain import DropoutKey, custom_op
from orthotrain_triton import norm_kernels
from orthotrain_triton.launching import key_arguments


@custom_op("orthotrain_triton::add_norm")
def _forward(
    branch: Tensor,
    residual: Tensor,
    weight: Tensor,
    key: Tensor | None,
    site: int,
    p: float,
    eps: float,
) -> tuple[Tensor, Tensor]:
    return norm_kernels.forward(branch, weight, eps, residual=residual, key=key, site=site, p=p)


@custom_op("orthotrain_triton::add_norm_backward")
def _backward(
    d_stream: Tensor,
    dy: Tensor,
    stream: Tensor,
    weight: Tensor,
    key: Tensor | None,
    site: int,
    p: float,
    eps: float,
) -> tuple[Tensor, Tensor, Tensor]:
    return norm_kernels.backward(
        dy, stream, weight, eps, d_summed=d_stream, key=key, site=site, p=p
    )


@_forward.register_fake
def _(branch: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return branch.new_empty(branch.shape), branch.new_empty(branch.shape)


@_backward.register_fake
def _(
    d_stream: Tensor, dy: Tensor, stream: Tensor, weight: Tensor, key: Tensor | None, *_: Any
) -> tuple[Tensor, Tensor, Tensor]:
    sums = stream.new_empty((1, stream.shape[-1]), dtype=torch.float32)
    return (
        stream.new_empty(stream.shape),
        stream.new_empty(0 if key is None else stream.shape),
        sums,
    )


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    _, _, weight, key, *ctx.settings = inputs
    ctx.save_for_backward(output[0], weight, key)


def _differentiate(ctx: Any, d_stream: Tensor, dy: Tensor) -> tuple[Tensor | None, ...]:
    stream, weight, key = ctx.saved_tensors
    d_residual, d_branch, sums = _backward(d_stream, dy, stream, weight, key, *ctx.settings)
    return (
        d_residual if key is None else d_branch,
        d_residual,
        sums[0].to(weight.dtype),
        *[None] * 4,
    )


_forward.register_autograd(_differentiate, setup_context=_save)


def add_norm(
    branch: Tensor,
    residual: Tensor,
    weight: Tensor,
    *,
    eps: float = 1e-5,
    p: float = 0.0,
    key: DropoutKey | None = None,
) -> tuple[Tensor, Tensor]:
    stream, normed = _forward(branch, residual, weight, *key_arguments(key, p, branch), p, eps)
    return stream, normed
