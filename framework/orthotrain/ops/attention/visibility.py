"""Which keys each query sees. They are always consecutive, so two numbers describe them."""

import torch
from torch import Tensor


def visible_keys(
    queries: int,
    keys: int,
    *,
    causal: bool = True,
    window: int | None = None,
    documents: Tensor | None = None,
    device: torch.device | str = "cpu",
) -> Tensor:
    """`first, stop`: query i of sample b sees the keys `range(first[b, i], stop[b, i])`.

    Each is (batch, queries) int64, or (1, queries) without `documents`, and neither decreases
    along a row. The arguments mean what they do in `ops.attention`. Nothing waits for the device.
    """
    position = torch.arange(keys - queries, keys, device=device)[None]  # negative before the keys
    first, stop = torch.zeros_like(position), torch.full_like(position, keys)
    if causal:
        stop = (position + 1).clamp(min=0)
    if window is not None:
        first = (position + 1 - min(window, keys)).clamp(min=0)
    if documents is not None:
        # A document is a run of equal ids, which gives a meaning even to ids that decrease.
        runs = (documents != documents.roll(1, 1)).cumsum(1).contiguous()
        before_the_keys = runs.new_full((len(runs), max(queries - keys, 0)), -1)
        own = torch.cat([before_the_keys, runs[:, max(keys - queries, 0) :]], 1)
        first = first.maximum(torch.searchsorted(runs, own))
        stop = stop.minimum(torch.searchsorted(runs, own, right=True))
    return torch.stack([first, stop])


def visibility_mask(
    q: Tensor, k: Tensor, *, causal: bool, window: int | None, documents: Tensor | None
) -> Tensor:
    """(batch or 1, 1, queries, keys), and true where a query sees a key."""
    first, stop = visible_keys(
        q.shape[2], k.shape[2], causal=causal, window=window, documents=documents, device=q.device
    )[:, :, None, :, None]
    key = torch.arange(k.shape[2], device=q.device)
    return torch.logical_and(first <= key, key < stop)
