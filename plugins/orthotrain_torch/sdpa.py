"""`ops.attention=sdpa`: PyTorch's own fused attention, which draws its own dropout masks."""

import itertools
from contextlib import AbstractContextManager, nullcontext
from functools import partial

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import pad, scaled_dot_product_attention

from orthotrain import DropoutKey, Implementation, visibility_mask


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = True,
    scale: float | None = None,
    p: float = 0.0,
    dropout_key: DropoutKey | None = None,
    window: int | None = None,
    documents: Tensor | None = None,
) -> Tensor:
    again = partial(attention, causal=causal, scale=scale, window=window, documents=documents)
    if p == 1:  # the kernels would divide by 1 - p
        return again(q, k, v) * 0
    queries, keys = q.shape[2], k.shape[2]
    if (causal or documents is not None) and queries > keys:  # the first queries see no key
        return pad(again(q[:, :, queries - keys :], k, v, p=p), (0, 0, queries - keys, 0))
    if scale is not None and scale <= 0:  # the kernels would also scale their mask's -inf
        q, scale = q * (-1 if scale else 0), -scale or 1.0
    seen = None
    hides_more = documents is not None or (window is not None and window < keys)
    if hides_more or (causal and 1 < queries < keys):  # `is_causal` would align top-left
        seen = visibility_mask(q, k, causal=causal, window=window, documents=documents)
    square, grouped = causal and queries == keys and seen is None, q.shape[1] != k.shape[1]
    guards = q.is_cuda and not torch.compiler.is_compiling()
    if guards:
        q, k, v = _aligned(q), _aligned(k), _aligned(v)
    with _without_cudnn() if q.is_cuda and (p or not guards) else nullcontext():
        out = scaled_dot_product_attention(
            q, k, v, attn_mask=seen, dropout_p=p, is_causal=square, scale=scale, enable_gqa=grouped
        )
    if guards and out.requires_grad:
        out.register_hook(partial(_with_strides, out.stride()))
    return out


def _without_cudnn() -> AbstractContextManager[object]:
    """Avoid cuDNN if any other back end is allowed.

    With dropout, cuDNN 9.19 gives four queries one mask. Under the compiler, which chooses the
    strides itself, `_with_strides` can't guard it.
    """
    others = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
    if not torch.compiler.is_compiling():
        cuda = torch.backends.cuda
        allowed = (
            cuda.flash_sdp_enabled(),
            cuda.mem_efficient_sdp_enabled(),
            cuda.math_sdp_enabled(),
        )
        others = list(itertools.compress(others, allowed))
    return sdpa_kernel(others) if others else nullcontext()


def _aligned(x: Tensor) -> Tensor:
    """`x`, copied unless its rows start on 16-byte boundaries.

    Some kernels return NaN otherwise.
    """
    steps = x.storage_offset(), *x.stride()[:-1]
    if x.stride(-1) == 1 and all(step * x.itemsize % 16 == 0 for step in steps):
        return x
    return x.clone(memory_format=torch.contiguous_format)


def _with_strides(strides: tuple[int, ...], grad: Tensor) -> Tensor:
    """Give the upstream gradient the output's strides.

    PyTorch caches cuDNN's backward by the layout of q, k and v alone, and the cached one reads
    every later gradient with the strides of the first.
    """
    if grad.stride() == strides and grad.storage_offset() * grad.itemsize % 16 == 0:
        return grad
    return grad.new_empty_strided(grad.shape, strides).copy_(grad)


IMPLEMENTATIONS = [
    Implementation(
        "attention",
        "sdpa",
        attention,
        devices=[device],
        own_masks=True,
        repeatable=device == "cpu",  # the GPU's backward sums with atomics
        priority=20,
        description="PyTorch's scaled_dot_product_attention",
    )
    for device in ("cpu", "cuda")
]
