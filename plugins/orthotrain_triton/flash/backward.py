"""Flash attention's backward kernels. Each gradient has one writer, so the bits are repeatable.

With P the probabilities, M the mask and c = 1 / (1 - p), the gradient of the scaled scores is
c · P · (M · dO vᵀ - mean), where mean = rowsum(dO · O) / c. The factor c is applied at the end.
"""

import triton
import triton.language as tl

from orthotrain_triton.flash.dropout import dropped, dropped_transposed, head_mask, padded
from orthotrain_triton.flash.tiles import SIZES, keys_seen, my_tile, pointers, read, write
from orthotrain_triton.launching import Heads

_LN2 = tl.constexpr(0.6931471805599453)


@triton.jit(do_not_specialize=SIZES)
def dq_kernel(
    q: Heads,
    k: Heads,
    v: Heads,
    out: Heads,
    d_out: Heads,
    dq: Heads,
    log_sums: tl.tensor,
    means: tl.tensor,  # like log_sums; written here, for `dkdv_kernel`
    bits: tl.tensor,
    key: tl.tensor,
    site: tl.tensor,
    threshold: tl.tensor,
    keep_scale: tl.tensor,
    scale: tl.tensor,
    heads: tl.tensor,
    group: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    lead: tl.tensor,
    band: tl.tensor,
    DIM: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    tiles = padded(queries) // QUERIES
    tile, sample, head = my_tile(tiles, heads, band)
    first = (tiles - 1 - tile) * QUERIES
    query = first + tl.arange(0, QUERIES)
    q_tile = read(pointers(q, sample, head, QUERIES, BLOCK_DIM), first, queries, DIM, True)
    grad = read(pointers(d_out, sample, head, QUERIES, BLOCK_DIM), first, queries, DIM, True)
    out_tile = read(pointers(out, sample, head, QUERIES, BLOCK_DIM), first, queries, DIM, True)
    at = (sample * heads + head) * padded(queries) + query
    log_sum = tl.load(log_sums + at)
    mean = tl.sum(grad.to(tl.float32) * out_tile.to(tl.float32), 1) / tl.maximum(keep_scale, 1.0)
    tl.store(means + at, mean)
    k_tiles = pointers(k, sample, head // group, KEYS, BLOCK_DIM)
    v_tiles = pointers(v, sample, head // group, KEYS, BLOCK_DIM)
    mask = head_mask(bits, key, site, threshold, sample, head, heads, queries, keys)

    total = tl.zeros((QUERIES, BLOCK_DIM), tl.float32)
    whole, end = keys_seen(first, keys, lead, QUERIES, KEYS)
    for EDGE in tl.static_range(2):
        for first_key in range(whole if EDGE else 0, end if EDGE else whole, KEYS):
            k_tile = read(k_tiles, first_key, keys, DIM, EDGE)
            v_tile = read(v_tiles, first_key, keys, DIM, EDGE)
            scores = tl.dot(q_tile, k_tile.T, input_precision="ieee")
            d_weights = tl.dot(grad, v_tile.T, input_precision="ieee")
            weights = tl.exp2((scores - log_sum[:, None]) * scale)
            if EDGE:
                last = tl.minimum(query + lead, keys - 1) - first_key
                weights = tl.where(tl.arange(0, KEYS)[None, :] <= last[:, None], weights, 0.0)
            d_scores = weights * (dropped(d_weights, mask, first, first_key) - mean[:, None])
            total = tl.dot(d_scores.to(k_tile.dtype), k_tile, total, input_precision="ieee")

    total *= keep_scale * scale * _LN2
    write(pointers(dq, sample, head, QUERIES, BLOCK_DIM), total, first, queries, DIM)


@triton.jit(do_not_specialize=SIZES)
def dkdv_kernel(
    q: Heads,
    k: Heads,
    v: Heads,
    d_out: Heads,
    dk: Heads,
    dv: Heads,
    log_sums: tl.tensor,
    means: tl.tensor,
    bits: tl.tensor,
    key: tl.tensor,
    site: tl.tensor,
    threshold: tl.tensor,
    keep_scale: tl.tensor,
    scale: tl.tensor,
    heads: tl.tensor,
    group: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    lead: tl.tensor,
    band: tl.tensor,
    DIM: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """Tiles are (keys, queries) here. Queries past the end read a zero d_out, so add nothing."""
    tile, sample, kv_head = my_tile(tl.cdiv(keys, KEYS), heads // group, band)
    first = tile * KEYS
    k_tile = read(pointers(k, sample, kv_head, KEYS, BLOCK_DIM), first, keys, DIM, True)
    v_tile = read(pointers(v, sample, kv_head, KEYS, BLOCK_DIM), first, keys, DIM, True)
    # The first tile of queries that sees any of these keys, and the first that sees them all.
    start = tl.maximum(0, first - lead) // QUERIES * QUERIES
    whole = tl.cdiv(tl.maximum(0, tl.minimum(queries, first + KEYS - 1 - lead)), QUERIES) * QUERIES

    dk_total = tl.zeros((KEYS, BLOCK_DIM), tl.float32)
    dv_total = tl.zeros((KEYS, BLOCK_DIM), tl.float32)
    for member in range(group):
        head = kv_head * group + member
        q_tiles = pointers(q, sample, head, QUERIES, BLOCK_DIM)
        grads = pointers(d_out, sample, head, QUERIES, BLOCK_DIM)
        mask = head_mask(bits, key, site, threshold, sample, head, heads, queries, keys)
        at = (sample * heads + head) * padded(queries) + tl.arange(0, QUERIES)
        for WHOLE in tl.static_range(2):
            for first_query in range(
                whole if WHOLE else start, queries if WHOLE else whole, QUERIES
            ):
                q_tile = read(q_tiles, first_query, queries, DIM, True)
                grad = read(grads, first_query, queries, DIM, True)
                scores = tl.dot(k_tile, q_tile.T, input_precision="ieee")
                d_weights = tl.dot(v_tile, grad.T, input_precision="ieee")
                weights = tl.exp2((scores - tl.load(log_sums + at + first_query)[None, :]) * scale)
                if not WHOLE:
                    least = first + tl.arange(0, KEYS) - lead - first_query
                    weights = tl.where(
                        tl.arange(0, QUERIES)[None, :] >= least[:, None], weights, 0.0
                    )
                kept = dropped_transposed(weights, mask, first_query, first)
                dv_total = tl.dot(kept.to(grad.dtype), grad, dv_total, input_precision="ieee")
                mean = tl.load(means + at + first_query)[None, :]
                if len(mask) == 1:
                    d_scores = weights * (d_weights - mean)
                else:
                    d_scores = kept * d_weights - weights * mean
                dk_total = tl.dot(
                    d_scores.to(q_tile.dtype), q_tile, dk_total, input_precision="ieee"
                )

    dk_total *= keep_scale * scale * _LN2
    write(pointers(dk, sample, kv_head, KEYS, BLOCK_DIM), dk_total, first, keys, DIM)
    write(pointers(dv, sample, kv_head, KEYS, BLOCK_DIM), dv_total * keep_scale, first, keys, DIM)
