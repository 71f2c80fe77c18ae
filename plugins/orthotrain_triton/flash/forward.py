"""Flash attention's forward kernel: a program takes a tile of queries along the keys they see."""

import triton
import triton.language as tl

from orthotrain_triton.flash.dropout import dropped, head_mask
from orthotrain_triton.flash.sight import OF_QUERIES, Sight, masked, my_tokens, span, tiles_seen
from orthotrain_triton.flash.tiles import SIZES, padded, read, tiles_of, write
from orthotrain_triton.launching import Heads


@triton.jit(do_not_specialize=[*SIZES, "group"])
def forward_kernel(
    q: Heads,
    k: Heads,
    v: Heads,
    out: Heads,
    log_sums: tl.tensor,  # (batch · heads, padded queries), in the units of unscaled scores
    key: tl.tensor,
    site: tl.tensor,
    threshold: tl.tensor,
    bits: tl.tensor,
    spans: tl.tensor,
    keep_scale: tl.tensor,
    scale: tl.tensor,  # positive, and times log₂e
    heads: tl.tensor,
    group: tl.tensor,  # query heads for each kv head
    queries: tl.tensor,
    keys: tl.tensor,
    lead: tl.tensor,
    window: tl.tensor,
    table: tl.tensor,
    band: tl.tensor,
    DIM: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    sight = Sight(queries, keys, lead, window, table)
    first_query, sample, head = my_tokens(OF_QUERIES, heads, band, sight, QUERIES)
    query = first_query + tl.arange(0, QUERIES)
    q_tile = read(tiles_of(q, sample, head, QUERIES, BLOCK_DIM), first_query, queries, DIM)
    k_tiles = tiles_of(k, sample, head // group, KEYS, BLOCK_DIM)
    v_tiles = tiles_of(v, sample, head // group, KEYS, BLOCK_DIM)
    mask = head_mask(bits, spans, key, site, threshold, sample, head, heads, queries, keys)

    mixed, total = tl.zeros((QUERIES, BLOCK_DIM), tl.float32), tl.zeros((QUERIES,), tl.float32)
    top = tl.full((QUERIES,), -3e38, tl.float32)  # finite, so a row that sees no key isn't NaN
    BOUNDED: tl.constexpr = window is not None or table is not None
    first, stop = span(OF_QUERIES, query, sample, sight)
    begin, whole_begin, whole_end, end = tiles_seen(
        OF_QUERIES, first_query, sample, sight, QUERIES, KEYS
    )
    for first_key in range(begin, end, KEYS):
        k_tile = read(k_tiles, first_key, keys, DIM)
        scores = tl.dot(q_tile, k_tile.T, input_precision="ieee")
        if (first_key < whole_begin) | (first_key >= whole_end):
            scores = masked(scores, -float("inf"), first, stop, first_key, BOUNDED, True)
        new_top = tl.maximum(top, tl.max(scores, 1))
        # Subtract, then scale: one fused multiply-add would overflow on huge scores.
        weights = tl.exp2((scores - new_top[:, None]) * scale)
        shrink = tl.exp2((top - new_top) * scale)
        top, total = new_top, total * shrink + tl.sum(weights, 1)
        kept = dropped(weights, mask, first_query, first_key).to(q_tile.dtype)
        v_tile = read(v_tiles, first_key, keys, DIM)
        mixed = tl.dot(kept, v_tile, mixed * shrink[:, None], input_precision="ieee")

    total = tl.where(total == 0, 1.0, total)
    mixed *= (keep_scale / total)[:, None]
    write(tiles_of(out, sample, head, QUERIES, BLOCK_DIM), mixed, first_query, queries, DIM)
    at = (sample * heads + head) * padded(queries) + query
    tl.store(log_sums + at, top + tl.log2(total) / scale)
