"""Masks at one bit an element: row-major element i is bit i % 8 of byte i // 8."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor


def pack_mask(mask: Tensor) -> Tensor:
    """A boolean mask as a flat uint8 tensor. Spare bits in the last byte are zero."""
    bits = torch.nn.functional.pad(mask.flatten().to(torch.uint8), (0, -mask.numel() % 8))
    return (bits.view(-1, 8) << _places(mask)).sum(1, dtype=torch.uint8)


def unpack_mask(packed: Tensor, shape: Sequence[int]) -> Tensor:
    """Unpack a boolean mask of `shape`. Any further bits in `packed` are ignored."""
    bits = (packed[:, None] >> _places(packed)) & 1
    return bits.flatten()[: math.prod(shape)].reshape(shape).bool()


def _places(like: Tensor) -> Tensor:
    return torch.arange(8, dtype=torch.uint8, device=like.device)
