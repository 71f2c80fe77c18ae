"""RMSNorm with a backward of its own. Put your kernels in `forward` and `backward`."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass
class Options:
    """The settings under `plugins.frozen`."""

    save_scale: bool = True  # keep each row's 1 / rms for backward, or else work it out again


def rmsnorm(
    x: Tensor,  # (..., channels), with any strides
    weight: Tensor,  # (channels,), in x's dtype or fp32
    bias: Tensor | None = None,  # like weight
    *,
    eps: float = 1e-5,
    options: Options,
) -> Tensor:
    return _RMSNorm.apply(x, weight, bias, eps, options.save_scale)


class _RMSNorm(torch.autograd.Function):
    """Computes in at least fp32, and writes to none of the tensors that it is given."""

    @staticmethod
    def forward(ctx, x, weight, bias, eps, save_scale):
        wide = _widened(x)
        scale = _scale(wide, eps)
        ctx.save_for_backward(x, weight, scale if save_scale else None)
        ctx.eps, ctx.has_bias = eps, bias is not None
        y = wide * scale * weight
        return (y if bias is None else y + bias).to(x.dtype)

    @staticmethod
    def backward(ctx, grad):
        x, weight, scale = ctx.saved_tensors
        wide, grad = _widened(x), _widened(grad)
        scale = _scale(wide, ctx.eps) if scale is None else scale
        normed, weighted = wide * scale, grad * weight
        grad_x = scale * (weighted - normed * (weighted * normed).mean(-1, keepdim=True))
        grad_weight = (grad * normed).sum_to_size(weight.shape)
        grad_bias = grad.sum_to_size(weight.shape).clone() if ctx.has_bias else None
        return grad_x, grad_weight, grad_bias, None, None  # autograd casts each to its input's dtype


def _widened(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _scale(x: Tensor, eps: float) -> Tensor:
    return torch.rsqrt((x * x).mean(-1, keepdim=True) + eps)
