"""Flash attention's backward kernels. Each gradient has one writer, so the bits are repeatable.

With P the probabilities, M the mask and c = 1 / (1 - p), the gradient of the scaled scores is
c · P · (M · dO vᵀ - mean), where mean = rowsum(dO · O) / c. The factor c is applied at the end.
"""

import triton
import triton.language as tl

from orthotrain_triton.flash.dropout import dropped, dropped_transposed, head_mask
from orthotrain_triton.flash.sight import (
    OF_KEYS,
    OF_QUERIES,
    Sight,
    masked,
    my_tokens,
    span,
    tiles_seen,
)
from orthotrain_triton.flash.tiles import SIZES, padded, read, tiles_of, write
from orthotrain_triton.launching import Heads

LN2 = tl.constexpr(0.6931471805599453)


@triton.jit(do_not_specialize=[*SIZES, "group"])
def dq_kernel(
    q: Heads,
    k: Heads,
    v: Heads,
    d_out: Heads,
    out: Heads,
    dq: Heads,
    log_sums: tl.tensor,
    stats: tl.tensor,  # each query's (log sum, mean), written here for `dkdv_kernel`
    key: tl.tensor,
    site: tl.tensor,
    threshold: tl.tensor,
    bits: tl.tensor,
    spans: tl.tensor,
    keep_scale: tl.tensor,
    scale: tl.tensor,
    heads: tl.tensor,
    group: tl.tensor,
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
    start, sample, head = my_tokens(OF_QUERIES, heads, band, sight, QUERIES)
    query = start + tl.arange(0, QUERIES)
    q_tile = read(tiles_of(q, sample, head, QUERIES, BLOCK_DIM), start, queries, DIM)
    grad = read(tiles_of(d_out, sample, head, QUERIES, BLOCK_DIM), start, queries, DIM)
    out_tile = read(tiles_of(out, sample, head, QUERIES, BLOCK_DIM), start, queries, DIM)
    at = (sample * heads + head) * padded(queries) + query
    log_sum = tl.load(log_sums + at)
    mean = tl.sum(grad.to(tl.float32) * out_tile.to(tl.float32), 1) / tl.maximum(keep_scale, 1.0)
    tl.store(stats + 2 * at, log_sum)
    tl.store(stats + 2 * at + 1, mean)
    k_tiles = tiles_of(k, sample, head // group, KEYS, BLOCK_DIM)
    v_tiles = tiles_of(v, sample, head // group, KEYS, BLOCK_DIM)
    mask = head_mask(bits, spans, key, site, threshold, sample, head, heads, queries, keys)

    total = tl.zeros((QUERIES, BLOCK_DIM), tl.float32)
    BOUNDED: tl.constexpr = window is not None or table is not None
    first, stop = span(OF_QUERIES, query, sample, sight)
    begin, whole_begin, whole_end, end = tiles_seen(OF_QUERIES, start, sample, sight, QUERIES, KEYS)
    for first_key in range(begin, end, KEYS):
        k_tile = read(k_tiles, first_key, keys, DIM)
        v_tile = read(v_tiles, first_key, keys, DIM)
        scores = tl.dot(q_tile, k_tile.T, input_precision="ieee")
        d_weights = tl.dot(grad, v_tile.T, input_precision="ieee")
        weights = tl.exp2((scores - log_sum[:, None]) * scale)
        if (first_key < whole_begin) | (first_key >= whole_end):
            weights = masked(weights, 0.0, first, stop, first_key, BOUNDED, True)
        d_scores = weights * (dropped(d_weights, mask, start, first_key) - mean[:, None])
        total = tl.dot(d_scores.to(k_tile.dtype), k_tile, total, input_precision="ieee")

    total *= keep_scale * scale * LN2
    write(tiles_of(dq, sample, head, QUERIES, BLOCK_DIM), total, start, queries, DIM)


@triton.jit(do_not_specialize=SIZES)
def dkdv_kernel(
    q: Heads,
    k: Heads,
    v: Heads,
    d_out: Heads,
    dk: Heads,
    dv: Heads,
    stats: tl.tensor,
    key: tl.tensor,
    site: tl.tensor,
    threshold: tl.tensor,
    bits: tl.tensor,
    spans: tl.tensor,
    keep_scale: tl.tensor,
    scale: tl.tensor,
    heads: tl.tensor,
    group: tl.tensor,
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
    """Tiles are (keys, queries) here. Queries past the end read a zero d_out, so add nothing."""
    sight = Sight(queries, keys, lead, window, table)
    start, sample, kv_head = my_tokens(OF_KEYS, heads // group, band, sight, KEYS)
    k_tile = read(tiles_of(k, sample, kv_head, KEYS, BLOCK_DIM), start, keys, DIM)
    v_tile = read(tiles_of(v, sample, kv_head, KEYS, BLOCK_DIM), start, keys, DIM)
    BOUNDED: tl.constexpr = window is not None or table is not None
    first, stop = span(OF_KEYS, start + tl.arange(0, KEYS), sample, sight)
    begin, whole_begin, whole_end, end = tiles_seen(OF_KEYS, start, sample, sight, KEYS, QUERIES)
    if not BOUNDED:
        whole_end = end
    unmasked = whole_end - whole_begin

    dk_sum = tl.zeros((KEYS, BLOCK_DIM), tl.float32)
    dv_sum = tl.zeros((KEYS, BLOCK_DIM), tl.float32)
    for member in range(group):
        head = kv_head * group + member
        q_tiles = tiles_of(q, sample, head, QUERIES, BLOCK_DIM)
        grads = tiles_of(d_out, sample, head, QUERIES, BLOCK_DIM)
        mask = head_mask(bits, spans, key, site, threshold, sample, head, heads, queries, keys)
        my_stats = stats + 2 * (sample * heads + head) * padded(queries)
        pairs = 2 * tl.arange(0, QUERIES)[:, None] + tl.arange(0, 2)[None, :]
        # Two loops, since a branch would keep the four products from overlapping.
        for WHOLE in tl.static_range(2):
            low, high = (whole_begin, whole_end) if WHOLE else (begin, end - unmasked)
            for step in range(low, high, QUERIES):
                first_query = step
                if BOUNDED and not WHOLE:  # the edges on both sides share this loop
                    first_query += tl.where(step < whole_begin, 0, unmasked)
                q_tile = read(q_tiles, first_query, queries, DIM)
                grad = read(grads, first_query, queries, DIM)
                scores = tl.dot(k_tile, q_tile.T, input_precision="ieee")
                d_weights = tl.dot(v_tile, grad.T, input_precision="ieee")
                log_sum, mean = tl.split(tl.load(my_stats + 2 * first_query + pairs))
                weights = tl.exp2((scores - log_sum[None, :]) * scale)
                if not WHOLE:
                    weights = masked(weights, 0.0, first, stop, first_query, True, BOUNDED)
                kept = dropped_transposed(weights, mask, first_query, start)
                dv_sum = tl.dot(kept.to(grad.dtype), grad, dv_sum, input_precision="ieee")
                if len(mask) == 1:
                    d_scores = weights * (d_weights - mean[None, :])
                else:
                    d_scores = kept * d_weights - weights * mean[None, :]
                dk_sum = tl.dot(d_scores.to(grad.dtype), q_tile, dk_sum, input_precision="ieee")

    dk_sum *= keep_scale * scale * LN2
    write(tiles_of(dk, sample, kv_head, KEYS, BLOCK_DIM), dk_sum, start, keys, DIM)
    write(tiles_of(dv, sample, kv_head, KEYS, BLOCK_DIM), dv_sum * keep_scale, start, keys, DIM)
