"""Matrix products of 16-bit operands that come out in fp32, with no cast after them."""

import torch
from torch import Tensor

from orthotrain import custom_op


def multiply_into(out: Tensor, a: Tensor, b: Tensor, *, add: bool = False) -> None:
    """out = a b, or out += a b."""
    if out.dtype == a.dtype or not out.is_cuda:
        out.addmm_(a.to(out.dtype), b.to(out.dtype), beta=int(add))
    elif add:
        torch.addmm(out, a, b, out_dtype=out.dtype, out=out)
    else:
        torch.mm(a, b, out_dtype=out.dtype, out=out)


@custom_op("orthotrain_triton::weight_gradient")
def weight_gradient(grad: Tensor, x: Tensor, dtype: torch.dtype) -> Tensor:
    """The gradient of w in x wᵀ, in w's own `dtype`."""
    out = _empty_gradient(grad, x, dtype)
    multiply_into(out, grad.reshape(-1, grad.shape[-1]).T, x.reshape(-1, x.shape[-1]))
    return out


@weight_gradient.register_fake
def _empty_gradient(grad: Tensor, x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.new_empty((grad.shape[-1], x.shape[-1]), dtype=dtype)
