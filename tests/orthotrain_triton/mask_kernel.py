"""Calls every device function on sample 1: attention's at the last head, queries and keys."""

import triton
import triton.language as tl

from orthotrain.masks import triton as masks


@triton.jit
def draw_all(key, site, threshold, groups, elements, tile, words):
    stream = masks.load_stream(key, site, threshold)
    row = tl.arange(0, 16)
    at = 8 * row[:, None] + tl.arange(0, 8)[None, :]
    tl.store(groups + at, masks.keep_groups(stream, 1, row))
    tl.store(elements + at, masks.keep_elements(stream, 1, at))
    query = 2**21 - 16 + row
    kept = masks.keep_attention(stream, 1, 511, query, 2**21 - 64, 64)
    tl.store(tile + 64 * row[:, None] + tl.arange(0, 64)[None, :], kept)
    tl.store(words + row, masks.keep_attention_bits(stream, 1, 511, query, 2**16 - 1))
