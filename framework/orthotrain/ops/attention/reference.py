"""What attention means, which keys each query sees, and which arguments it takes."""

import torch
from torch import Tensor

from orthotrain.errors import UsageError
from orthotrain.masks import (
    DropoutKey,
    attention_keep_mask,
    check_attention_size,
    check_dropout,
    keep_scale,
)
from orthotrain.ops.contract import Request, expect, expect_floats, widened


def attention(
    q: Tensor,  # (batch, heads, queries, dim)
    k: Tensor,  # (batch, kv_heads, keys, dim)
    v: Tensor,  # like k
    *,
    causal: bool = True,
    scale: float | None = None,
    p: float = 0.0,
    dropout_key: DropoutKey | None = None,
    window: int | None = None,
    documents: Tensor | None = None,  # (batch, keys) integers that never decrease along a row
) -> Tensor:
    """softmax(q kᵀ · scale) v, where `scale` defaults to 1 / √dim.

    Query head h reads kv head h // (heads / kv_heads). The queries stand at the positions of the
    last keys, so a causal mask aligns bottom-right. With a `window`, a query sees its own position
    and the `window` - 1 keys before it. With `documents`, it sees only keys of the document at its
    own position. A query that sees no key gives zeros.
    """
    weights = visible_softmax(scaled_scores(q, k, scale), causal, window, documents)
    return dropped(weights, p, dropout_key).to(v.dtype) @ by_query_head(v, q)


def by_query_head(x: Tensor, q: Tensor) -> Tensor:
    group = q.shape[1] // x.shape[1]
    return x if group == 1 else x.repeat_interleave(group, dim=1)


def scaled_scores(q: Tensor, k: Tensor, scale: float | None) -> Tensor:
    scale = q.shape[3] ** -0.5 if scale is None else scale
    return widened(q) @ widened(by_query_head(k, q)).mT * scale


def visible_softmax(
    scores: Tensor, causal: bool, window: int | None, documents: Tensor | None
) -> Tensor:
    """Each query's softmax over the keys that it sees."""
    if not causal and documents is None:
        return scores.softmax(-1)
    queries, keys = scores.shape[2:]
    first, stop = visible_keys(
        queries, keys, causal=causal, window=window, documents=documents, device=scores.device
    )[:, :, None, :, None]
    key = torch.arange(keys, device=scores.device)
    blind = first == stop  # softmax would give these rows NaN
    weights = scores.masked_fill(((key < first) | (key >= stop)) & ~blind, -torch.inf).softmax(-1)
    return weights.masked_fill(blind, 0) if queries > keys else weights


def dropped(weights: Tensor, p: float, key: DropoutKey | None) -> Tensor:
    if p == 0 or key is None:
        return weights
    keep = attention_keep_mask(weights.shape, p=p, key=key, device=weights.device)
    return torch.where(keep, weights * keep_scale(p), 0)


def check(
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
) -> Request:
    expect_floats("attention", {"q": q, "k": k, "v": v})
    fits = q.ndim == k.ndim == 4 and k.shape == v.shape
    fits = fits and q.shape[0] == k.shape[0] and q.shape[3] == k.shape[3] > 0
    expectation = "q as (batch, heads, queries, dim), and k and v as (batch, kv_heads, keys, dim)"
    expect(fits, "attention", expectation, q=q, k=k, v=v)
    grouped = k.shape[1] > 0 and q.shape[1] % k.shape[1] == 0
    expect(grouped, "attention", "heads to be a multiple of kv_heads", q=q, k=k)
    check_dropout(p, dropout_key, q.shape[0], "dropout_key")
    if p > 0:
        check_attention_size(q.shape[1], max(q.shape[2], k.shape[2]))
    if window is not None:
        _check_window(window, causal)
    if documents is not None:
        _check_documents(documents, k)
    return Request(q.device, q.dtype, p=p, head_dim=q.shape[3])


def _check_window(window: int, causal: bool) -> None:
    if isinstance(window, bool) or not isinstance(window, int) or window < 1:
        raise UsageError(f"attention expects window to be an int of at least 1, not {window!r}.")
    if not causal:
        raise UsageError("attention's window looks only backwards, so it needs causal=True.")


def _check_documents(documents: Tensor, k: Tensor) -> None:
    if not isinstance(documents, Tensor):
        kind = type(documents).__name__
        raise UsageError(f"attention expects documents to be a tensor, not a {kind}.")
    fits = documents.shape == (k.shape[0], k.shape[2]) and documents.device == k.device
    fits = fits and documents.dtype in (torch.int64, torch.int32)
    expectation = "int64 or int32 documents as (batch, keys), on k's device"
    expect(fits, "attention", expectation, documents=documents, k=k)
    if documents.device.type != "cpu":  # reading the ids would wait for the device
        return
    decreases = documents[:, 1:] < documents[:, :-1]
    message = "attention expects documents that never decrease along a row"
    if torch.compiler.is_compiling():
        torch._assert_async(~decreases.any(), f"{message}.")
    elif decreases.any():
        sample, key = decreases.nonzero()[0].tolist()
        before, after = documents[sample, key : key + 2].tolist()
        raise UsageError(
            f"{message}, but documents[{sample}, {key + 1}] is {after}, after {before}."
        )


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
