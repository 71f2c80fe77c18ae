"""`ops.dropout=eager`: the contract's mask in PyTorch, drawn again in backward."""

from typing import Any

import torch
from torch import Tensor

from orthotrain import DropoutKey, Implementation, keep_mask, keep_scale, pack_mask, unpack_mask

_SAME_SIZE_INTEGER = {2: torch.int16, 4: torch.int32, 8: torch.int64}


def dropout(
    x: Tensor,
    *,
    p: float,
    key: DropoutKey | None = None,
    mask: Tensor | None = None,
    return_mask: bool = False,
    inverse_scale: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    if inverse_scale is not None:
        x = x.float() * inverse_scale.reshape(())
    if return_mask:
        mask = pack_mask(_keep(x, p, key, mask))
    y = x
    if p > 0 or mask is not None:
        y = _Dropout.apply(x, p, key, mask)  # type: ignore[no-untyped-call, unused-ignore]
    y = y.to(out_dtype or x.dtype)
    return (y, mask) if return_mask and mask is not None else y


class _Dropout(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, p: float, key: DropoutKey, mask: Tensor | None) -> Tensor:
        ctx.p, ctx.key = p, key
        ctx.save_for_backward(mask)
        return _drop(x, p, _keep(x, p, key, mask))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        (mask,) = ctx.saved_tensors
        keep = _keep(grad, ctx.p, ctx.key, mask)
        return _drop(grad, ctx.p, keep), None, None, None


def _keep(x: Tensor, p: float, key: DropoutKey | None, mask: Tensor | None) -> Tensor:
    if mask is not None:
        return mask if mask.dtype == torch.bool else unpack_mask(mask, x.shape)
    if key is None:
        return torch.ones(x.shape, dtype=torch.bool, device=x.device)
    return keep_mask(x.shape, p=p, key=key, device=x.device)


def _drop(x: Tensor, p: float, keep: Tensor) -> Tensor:
    if p == 1:
        return torch.zeros_like(x)
    scaled = x * keep_scale(p)
    if scaled.requires_grad or torch.compiler.is_compiling():
        return torch.where(keep, scaled, 0)
    # On a CPU, `where` is slow on a random mask. Multiplying the bits by 0 or 1 is fast, and it
    # also turns a dropped infinity into zero.
    scaled.view(_SAME_SIZE_INTEGER[x.itemsize]).mul_(keep.view(torch.uint8))
    return scaled


IMPLEMENTATIONS = [Implementation("dropout", "eager", dropout, description="plain PyTorch")]
