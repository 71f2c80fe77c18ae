"""`ops.add_norm=native`: dropout, residual add and RMSNorm in one pass, forward and backward."""

import math
from typing import Any

import torch
from torch import Tensor

from orthotrain import DropoutKey, custom_op
from orthotrain_cpu.calling import call, key_arguments, mask

_CHUNK = 32  # rows whose share of the weight's gradient is summed in fp32


def _sizes(x: Tensor) -> tuple[int, int, int]:
    """The rows, the rows in a sample, and the width."""
    return math.prod(x.shape[:-1]), math.prod(x.shape[1:-1]), x.shape[-1]


@custom_op("orthotrain_cpu::add_norm")
def _forward(
    branch: Tensor,
    residual: Tensor,
    weight: Tensor,
    eps: float,
    key: Tensor | None,
    site: int,
    p: float,
) -> tuple[Tensor, Tensor, Tensor]:
    outputs = _empty_outputs(branch)
    inputs = (x.contiguous() for x in (branch, residual, weight))
    call("add_norm", *outputs, *inputs, *_sizes(branch), eps, mask(key, site, p))
    return outputs


@custom_op("orthotrain_cpu::add_norm_backward")
def _backward(
    d_stream: Tensor,
    d_normed: Tensor,
    stream: Tensor,
    inverse_rms: Tensor,
    weight: Tensor,
    key: Tensor | None,
    site: int,
    p: float,
    for_weight: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    saved = d_stream, d_normed, stream, inverse_rms, weight
    grads, sizes = _empty_grads(*saved, key, for_weight), _sizes(stream)
    shares = stream.new_zeros(math.ceil(sizes[0] / _CHUNK), sizes[2]) if for_weight else None
    inputs = (x.contiguous() for x in saved)
    call("add_norm_backward", *grads, shares, *inputs, *sizes, _CHUNK, mask(key, site, p))
    return grads


@_forward.register_fake
def _empty_outputs(branch: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    shape = branch.shape
    return branch.new_empty(shape), branch.new_empty(shape), branch.new_empty(shape[:-1])


@_backward.register_fake
def _empty_grads(*inputs: Any) -> tuple[Tensor, Tensor, Tensor]:
    """Gradients of the residual, branch and weight. Without dropout the branch shares the first."""
    _, _, stream, _, weight, key = inputs[:6]
    d_branch = stream.new_empty(0 if key is None else stream.shape)
    return (
        stream.new_empty(stream.shape),
        d_branch,
        weight.new_empty(weight.shape if inputs[-1] else 0),
    )


class _AddNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, branch: Tensor, residual: Tensor, weight: Tensor, *settings: Any
    ) -> tuple[Tensor, Tensor]:
        stream, normed, inverse_rms = _forward(branch, residual, weight, *settings)
        _, key, ctx.site, ctx.p = settings
        ctx.save_for_backward(stream, inverse_rms, weight, key)
        return stream, normed

    @staticmethod
    def backward(ctx: Any, d_stream: Tensor, d_normed: Tensor) -> tuple[Tensor | None, ...]:
        (*saved, key), for_weight = ctx.saved_tensors, ctx.needs_input_grad[2]
        settings = key, ctx.site, ctx.p, for_weight
        d_residual, d_branch, d_weight = _backward(d_stream, d_normed, *saved, *settings)
        d_branch = d_residual if key is None else d_branch
        return d_branch, d_residual, d_weight if for_weight else None, *[None] * 4


def add_norm(
    branch: Tensor,
    residual: Tensor,
    weight: Tensor,
    *,
    eps: float = 1e-5,
    p: float = 0.0,
    key: DropoutKey | None = None,
) -> tuple[Tensor, Tensor]:
    inputs = branch, residual, weight.float(), eps, *key_arguments(key, p)
    stream, normed = _AddNorm.apply(*inputs)  # type: ignore[no-untyped-call, unused-ignore]
    return stream, normed
