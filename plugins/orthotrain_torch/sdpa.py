"""`ops.attention=sdpa`: PyTorch's own fused attention, which can't follow the mask contract."""

from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

from orthotrain import Declined, DropoutKey, Implementation, Request

_OWN_MASKS = "PyTorch's kernels draw their own masks"


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = True,
    scale: float | None = None,
    p: float = 0.0,
    dropout_key: DropoutKey | None = None,
) -> Tensor:
    if p > 0:  # under torch.compile nothing else has asked `declines`
        raise Declined(f"ops.attention=sdpa can't run with p={p}: {_OWN_MASKS}.")
    queries, keys = q.shape[2], k.shape[2]
    if causal and queries > keys:  # the first queries see no key
        seeing = attention(q[:, :, queries - keys :], k, v, scale=scale)
        return pad(seeing, (0, 0, queries - keys, 0))
    if scale is not None and scale <= 0:  # the kernels scale their -inf too
        q, scale = q * (-1 if scale else 0), -scale or 1.0
    seen = None
    if causal and 1 < queries < keys:  # `is_causal` would align top-left
        seen = torch.ones(queries, keys, dtype=torch.bool, device=q.device).tril(keys - queries)
    square, grouped = causal and queries == keys, q.shape[1] != k.shape[1]
    guards = q.is_cuda and not torch.compiler.is_compiling()
    if guards:
        q, k, v = _aligned(q), _aligned(k), _aligned(v)
    out = scaled_dot_product_attention(
        q, k, v, attn_mask=seen, is_causal=square, scale=scale, enable_gqa=grouped
    )
    if guards and out.requires_grad:
        out.register_hook(partial(_with_strides, out.stride()))
    return out


def _aligned(x: Tensor) -> Tensor:
    """The GPU kernels read 16 bytes at a time, and some return NaN for rows that start between."""
    steps = x.storage_offset(), *x.stride()[:-1]
    if x.stride(-1) == 1 and all(step * x.itemsize % 16 == 0 for step in steps):
        return x
    return x.clone(memory_format=torch.contiguous_format)


def _with_strides(strides: tuple[int, ...], grad: Tensor) -> Tensor:
    """PyTorch reuses cuDNN's backward for any q, k and v that are laid out alike.

    That reads every later gradient with the strides of the first, so all take the output's.
    """
    if grad.stride() == strides and grad.storage_offset() * grad.itemsize % 16 == 0:
        return grad
    return grad.new_empty_strided(grad.shape, strides).copy_(grad)


def _declines(request: Request) -> str | None:
    return _OWN_MASKS if request.p > 0 else None


IMPLEMENTATIONS = [
    Implementation(
        "attention",
        "sdpa",
        attention,
        devices=[device],
        declines=_declines,
        repeatable=device == "cpu",  # the GPU's backward sums with atomics
        priority=20,
        description="PyTorch's scaled_dot_product_attention",
    )
    for device in ("cpu", "cuda")
]
