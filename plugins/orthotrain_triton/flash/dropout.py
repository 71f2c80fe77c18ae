"""Attention's mask: drawn where it is used, or drawn once and kept at one bit a score.

The bits are (batch · heads, spans, queries) words from `keep_attention_bits`. In a span of 32
keys, key 8w + 2g + h is bit 8g + 4h + w.
"""

import triton
import triton.language as tl

from orthotrain.masks.triton import keep_attention, keep_attention_bits, load_stream
from orthotrain_triton.flash.tiles import PADDING

_PADDING = tl.constexpr(PADDING)


@triton.jit
def padded(length: tl.tensor) -> tl.tensor:
    return tl.cdiv(length, _PADDING) * _PADDING


@triton.jit(do_not_specialize=["heads", "queries", "keys", "lead", "site", "threshold"])
def draw_kernel(
    bits: tl.tensor,
    key: tl.tensor,
    site: tl.tensor,
    threshold: tl.tensor,
    heads: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    lead: tl.tensor,
) -> None:
    """A thread takes one query, and a program every few spans. Spans that none sees are zero."""
    tiles = tl.cdiv(queries, _PADDING)
    all_heads = tl.num_programs(0) // tiles
    index, tile = tl.program_id(0) % all_heads, tl.program_id(0) // all_heads
    first_query = (tiles - 1 - tile) * _PADDING
    stream, query = load_stream(key, site, threshold), first_query + tl.arange(0, _PADDING)
    mine = bits + index.to(tl.int64) * (padded(keys) // 32) * padded(queries) + query
    seen = tl.minimum(keys, first_query + _PADDING + lead)
    for span in range(tl.program_id(1), padded(keys) // 32, tl.num_programs(1)):
        word = tl.zeros((_PADDING,), tl.uint32)
        if 32 * span < seen:
            word = keep_attention_bits(stream, index // heads, index % heads, query, span)
        tl.store(mine + span * padded(queries), word)


@triton.jit
def head_mask(
    bits: tl.tensor,
    key: tl.tensor,
    site: tl.tensor,
    threshold: tl.tensor,
    sample: tl.tensor,
    head: tl.tensor,
    heads: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
) -> tl.tuple:
    """One head's mask, for `dropped`: nothing, its bits, or what it takes to draw it."""
    if bits is not None:
        mask: tl.tuple = (
            bits + (sample * heads + head) * (padded(keys) // 32) * padded(queries),
            padded(queries),
        )
    elif key is not None:
        mask = load_stream(key, site, threshold), sample, head
    else:
        mask = (sample,)
    return mask


@triton.jit
def dropped(
    x: tl.tensor, mask: tl.tuple, first_query: tl.tensor, first_key: tl.tensor
) -> tl.tensor:
    """A (queries, keys) tile with zeros where the mask drops."""
    QUERIES: tl.constexpr = x.shape[0]
    KEYS: tl.constexpr = x.shape[1]
    query = first_query + tl.arange(0, QUERIES)
    if len(mask) == 2:
        bits, stride = mask
        span = first_key // 32 + tl.arange(0, KEYS // 32)
        words = tl.load(bits + span[None, :] * stride + query[:, None])
        # Axes (query, span, w, g, h). A thread holds one g, so it tests bits that are constants.
        mine = words[:, :, None, None, None] >> (8 * tl.arange(0, 4))[None, None, None, :, None]
        place = tl.arange(0, 4)[:, None, None] + 4 * tl.arange(0, 2)[None, None, :]
        keep = tl.reshape((mine >> place[None, None, :, :, :]) & 1, QUERIES, KEYS)
        x = tl.where(keep != 0, x, 0.0)
    elif len(mask) == 3:
        x = tl.where(keep_attention(mask[0], mask[1], mask[2], query, first_key, KEYS), x, 0.0)
    return x


@triton.jit
def dropped_transposed(
    x: tl.tensor, mask: tl.tuple, first_query: tl.tensor, first_key: tl.tensor
) -> tl.tensor:
    """A (keys, queries) tile with zeros where the mask drops."""
    KEYS: tl.constexpr = x.shape[0]
    QUERIES: tl.constexpr = x.shape[1]
    query = first_query + tl.arange(0, QUERIES)
    if len(mask) == 2:
        bits, stride = mask
        span = first_key // 32 + tl.arange(0, KEYS // 32)
        words = tl.load(bits + span[:, None] * stride + query[None, :])
        key = tl.arange(0, 32)
        place = 8 * (key // 2 % 4) + 4 * (key % 2) + key // 8
        keep = words[:, None, :] & (1 << place)[None, :, None] != 0
        x = tl.where(tl.reshape(keep, KEYS, QUERIES), x, 0.0)
    elif len(mask) == 3:
        keep = keep_attention(mask[0], mask[1], mask[2], query, first_key, KEYS)
        x = tl.where(tl.trans(keep), x, 0.0)
    return x
