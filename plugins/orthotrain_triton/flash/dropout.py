"""Attention's dropout mask: drawn where it is used, or drawn once and kept at one bit a score.

The bits are (batch · heads, spans, queries) words from `keep_attention_bits`. In a span of 32
keys, key 8w + 2g + h is bit 8g + 4h + w. A window needs only a few spans for each query, so they
are kept in a ring whose size is a power of two.
"""

import triton
import triton.language as tl

from orthotrain.masks.triton import keep_attention, keep_attention_bits, load_stream
from orthotrain_triton.flash.sight import OF_QUERIES, Sight, tiles_seen
from orthotrain_triton.flash.tiles import PADDING, SIZES, padded

_PADDING = tl.constexpr(PADDING)


@triton.jit(do_not_specialize=[name for name in SIZES if name != "band"])
def draw_kernel(
    bits: tl.tensor,
    spans: tl.tensor,
    key: tl.tensor,
    site: tl.tensor,
    threshold: tl.tensor,
    heads: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    lead: tl.tensor,
    window: tl.tensor,
    table: tl.tensor,
) -> None:
    """Draw the bits, one query to a thread. Blocks that no query sees are left unset."""
    tiles = tl.cdiv(queries, _PADDING)
    all_heads = tl.num_programs(0) // tiles
    index, tile = tl.program_id(0) % all_heads, tl.program_id(0) // all_heads
    start, sample = (tiles - 1 - tile) * _PADDING, (index // heads).to(tl.int64)
    stream, query = load_stream(key, site, threshold), start + tl.arange(0, _PADDING)
    mine = bits + index.to(tl.int64) * spans * padded(queries) + query
    sight = Sight(queries, keys, lead, window, table)
    begin, _, _, end = tiles_seen(OF_QUERIES, start, sample, sight, _PADDING, 32)
    first_span = begin // _PADDING * _PADDING // 32 + tl.program_id(1)
    for span in range(first_span, padded(end) // 32, tl.num_programs(1)):
        word = tl.zeros((_PADDING,), tl.uint32)
        if (begin <= 32 * span) & (32 * span < end):
            word = keep_attention_bits(stream, sample, index % heads, query, span)
        tl.store(mine + (span & wrap_of(spans, keys)) * padded(queries), word)


@triton.jit
def wrap_of(spans: tl.tensor, keys: tl.tensor) -> tl.tensor:
    """The bits of a span's number that say where it is kept."""
    return tl.where(32 * spans < padded(keys), spans - 1, -1)


@triton.jit
def head_mask(
    bits: tl.tensor,
    spans: tl.tensor,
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
            bits + (sample * heads + head) * spans * padded(queries),
            padded(queries),
            wrap_of(spans, keys),
        )
    elif key is not None:
        mask = load_stream(key, site, threshold), (sample, head)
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
    if len(mask) == 3:
        bits, stride, wrap = mask
        span = (first_key // 32 & wrap) + tl.arange(0, KEYS // 32)
        words = tl.load(bits + span[None, :] * stride + query[:, None])
        # Axes (query, span, w, g, h). A thread holds one g, so it tests bits that are constants.
        mine = words[:, :, None, None, None] >> (8 * tl.arange(0, 4))[None, None, None, :, None]
        place = tl.arange(0, 4)[:, None, None] + 4 * tl.arange(0, 2)[None, None, :]
        keep = tl.reshape((mine >> place[None, None, :, :, :]) & 1, QUERIES, KEYS)
        x = tl.where(keep != 0, x, 0.0)
    elif len(mask) == 2:
        stream, place = mask
        x = tl.where(keep_attention(stream, place[0], place[1], query, first_key, KEYS), x, 0.0)
    return x


@triton.jit
def dropped_transposed(
    x: tl.tensor, mask: tl.tuple, first_query: tl.tensor, first_key: tl.tensor
) -> tl.tensor:
    """A (keys, queries) tile with zeros where the mask drops."""
    KEYS: tl.constexpr = x.shape[0]
    QUERIES: tl.constexpr = x.shape[1]
    query = first_query + tl.arange(0, QUERIES)
    if len(mask) == 3:
        bits, stride, wrap = mask
        span = (first_key // 32 & wrap) + tl.arange(0, KEYS // 32)
        words = tl.load(bits + span[:, None] * stride + query[None, :])
        key = tl.arange(0, 32)
        place = 8 * (key // 2 % 4) + 4 * (key % 2) + key // 8
        keep = words[:, None, :] & (1 << place)[None, :, None] != 0
        x = tl.where(tl.reshape(keep, KEYS, QUERIES), x, 0.0)
    elif len(mask) == 2:
        stream, place = mask
        keep = keep_attention(stream, place[0], place[1], query, first_key, KEYS)
        x = tl.where(tl.trans(keep), x, 0.0)
    return x
