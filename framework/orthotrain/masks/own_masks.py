"""Finds out which mask a kernel draws, so that a reference can use the same one.

A kernel's mask depends on the generators' state, on its key and on the layout of its tensors, but
not on their values. So a second call on well-chosen values reveals the mask.
"""

from collections.abc import Callable

import torch
from torch import Tensor


def filled_like(x: Tensor, value: float) -> Tensor:
    """A constant tensor with the strides and alignment of `x`, which may decide a kernel's path."""
    offset = int(x.storage_offset()) % 256
    extent = 1 + sum(
        max(size - 1, 0) * step for size, step in zip(x.shape, x.stride(), strict=True)
    )
    storage = torch.full((offset + extent,), value, dtype=x.dtype, device=x.device)
    return storage.as_strided(x.shape, x.stride(), offset).requires_grad_(x.requires_grad)


def read_attention_mask(attend: Callable[[Tensor], Tensor], v: Tensor) -> Tensor:
    """Read attention's dropout mask, as (..., queries, keys).

    `attend(v)` must have scores of zero, and draw the same mask on every call. With one-hot values,
    a query's output is nonzero at each key that it kept. Keys that a causal mask hides read as
    dropped, which changes nothing.
    """
    keys, width = v.shape[-2:]
    kept = []
    for first in range(0, max(keys, 1), width):
        one_hot = filled_like(v, 0)
        one_hot.detach()[..., first : first + width, :].diagonal(dim1=-2, dim2=-1).fill_(1)
        kept.append(attend(one_hot)[..., :width] != 0)
    return torch.cat(kept, -1)[..., :keys]
