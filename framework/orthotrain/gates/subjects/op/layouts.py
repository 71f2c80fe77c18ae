"""The same values, laid out in memory in the ways that catch a kernel's assumptions."""

import torch
from torch import Tensor

LAYOUTS = "dense", "transposed", "sliced", "offset", "permuted", "stepped"


def laid_out(x: Tensor, layout: str) -> Tensor:
    """A copy of `x`. The gaps in a float tensor hold NaN, so that reading one shows."""
    axes = list(range(x.ndim))  # from the largest stride to the smallest
    if layout == "transposed":
        axes.reverse()
    elif layout == "permuted" and x.ndim > 2:  # as when heads are split off a projection
        axes[-3], axes[-2] = axes[-2], axes[-3]
    strides, extent = [0] * x.ndim, 2 if layout == "stepped" else 1
    for axis in reversed(axes):
        padded = layout == "stepped" or (layout == "sliced" and axis == x.ndim - 1)
        strides[axis] = extent
        extent *= max(1, x.shape[axis]) + 3 * padded
    offset = int(layout == "offset")  # by one element, which breaks any alignment
    size, filler = (extent + 64 * offset) * x.itemsize, 0xFF if x.is_floating_point() else 0
    storage = torch.full((size,), filler, dtype=torch.uint8, device=x.device).view(x.dtype)
    return storage.as_strided(x.shape, strides, offset).copy_(x.detach())


def storage_bytes(x: Tensor) -> Tensor:
    """A view of all the memory behind `x`, gaps included."""
    return torch.empty(0, dtype=torch.uint8, device=x.device).set_(x.untyped_storage())
