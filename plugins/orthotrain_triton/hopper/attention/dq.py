"""The gradient of q, for Hopper. One tile's arithmetic overlaps the previous tile's product."""

import triton.experimental.gluon.language as gl
from triton.experimental import gluon
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from orthotrain_triton.flash.backward import LN2
from orthotrain_triton.flash.sight import OF_QUERIES, Sight
from orthotrain_triton.flash.tiles import SIZES, padded
from orthotrain_triton.hopper.attention import pipeline as line
from orthotrain_triton.hopper.attention.dropout import dropped, mask_words
from orthotrain_triton.hopper.attention.pipeline import ROWS, Ring, Work


@gluon.jit(do_not_specialize=[*SIZES, "group", "tickets"])
def dq_kernel(
    q: gl.tensor,
    k: gl.tensor,
    v: gl.tensor,
    d_out: gl.tensor,
    out: gl.tensor,
    dq: gl.tensor,
    log_sums: gl.tensor,
    means: gl.tensor,  # written here for `dkdv_kernel`
    counter: gl.tensor,
    tickets: gl.tensor,
    bits: gl.tensor,
    spans: gl.tensor,
    keep_scale: gl.tensor,
    scale: gl.tensor,
    heads: gl.tensor,
    group: gl.tensor,
    queries: gl.tensor,
    keys: gl.tensor,
    lead: gl.tensor,
    window: gl.tensor,
    table: gl.tensor,
    band: gl.tensor,
) -> None:
    work = Work(counter, tickets, heads, band, group, Sight(queries, keys, lead, window, table))
    SLOTS: gl.constexpr = 6  # as many as fit in shared memory
    held, box, stream = line.ring_of(q, 8, 2), line.mailbox(), line.ring_of(k, SLOTS, SLOTS)
    given = dq, log_sums, means, bits, spans, keep_scale, scale
    gl.warp_specialize(
        [
            (_sum_dq, (0, work, held, box, stream, given)),
            (_sum_dq, (1, work, held, box, stream, given)),
            (line.load_keys, (work, held, box, stream, (q, d_out), (out,), k, v)),
        ],
        [4, 1],  # warps and registers, of all but the first
        [232, 40],
    )


@gluon.jit
def _sum_dq(
    HALF: gl.constexpr, work: Work, held: Ring, box: gl.tensor, stream: Ring, given: gl.tuple
) -> None:
    """The stream is each warp group's tile of the output, and then tiles of k and v in turn."""
    dq, log_sums, means, bits, spans, keep_scale, scale = given
    KEYS: gl.constexpr = stream.tiles.shape[3]
    DIM: gl.constexpr = stream.tiles.shape[4]
    by_row: gl.constexpr = gl.SliceLayout(1, line.product_layout(KEYS))
    turn, item = 0, 0
    task = line.read_task(held, box, turn, HALF)
    while task.sample >= 0:
        start, index = task.start, task.sample.to(gl.int64) * work.heads + task.head
        at = index * padded(work.sight.queries) + start + gl.arange(0, ROWS, by_row)
        log_sum = gl.load(log_sums + at)
        begin, end, edges = line.part_seen(OF_QUERIES, work.sight, task, KEYS)
        # With heads of 64, ptxas 12.8 would wrongly reuse the registers of `grad` in the loop.
        grad = line.held_tile(held, turn, HALF, 1).load(line.operand_layout(KEYS))
        item = line.let_pass(stream, item, HALF)
        out_tile = line.receive(stream, item).slice(0, ROWS).load(line.operand_layout(KEYS))
        mean = gl.sum(grad.to(gl.float32) * out_tile.to(gl.float32), 1)
        mean = gl.convert_layout(mean, by_row, True) / gl.maximum(keep_scale, 1.0)
        gl.store(means + at, mean)
        line.release(stream, item)
        q_tile = line.held_tile(held, turn, HALF, 0)

        total = gl.zeros([ROWS, DIM], gl.float32, line.product_layout(DIM))
        item = line.let_pass(stream, item + 1, 1 - HALF)
        item = line.let_pass(stream, item, 2 * ((begin - task.begin) // KEYS))
        if begin < end:
            rows = log_sum, mean, scale, edges
            pending_scores = line.start_product(q_tile, line.receive(stream, item))
            pending_d_weights = line.start_product(grad, line.receive(stream, item + 1))
            words = mask_words(bits, spans, work.sight, index, start, begin, KEYS)
            latest = _d_scores(
                0, pending_scores, pending_d_weights, rows, begin, words, stream, item + 1
            )
            d_scores = line.as_operand(latest, stream)
            for first_key in range(begin + KEYS, end, KEYS):
                k_tile, v_tile = line.receive(stream, item + 2), line.receive(stream, item + 3)
                pending_scores = line.start_product(q_tile, k_tile)
                pending_d_weights = line.start_product(grad, v_tile)
                adding = warpgroup_mma(d_scores, line.tile_of(stream, item), total, is_async=True)
                words = mask_words(bits, spans, work.sight, index, start, first_key, KEYS)
                latest = _d_scores(
                    1, pending_scores, pending_d_weights, rows, first_key, words, stream, item + 3
                )
                line.keep_order(stream, item)
                total, d_scores, latest = warpgroup_mma_wait(0, [adding, d_scores, latest])
                line.release(stream, item)
                d_scores = line.as_operand(latest, stream)
                item += 2
            total = warpgroup_mma(d_scores, line.tile_of(stream, item), total)
            line.release(stream, item)
            item += 2
        item = line.let_pass(stream, item, 2 * ((task.end - end) // KEYS))

        total *= keep_scale * scale * LN2
        line.write_back(held, turn, HALF, (dq,), (total,), task)
        turn += 1
        task = line.read_task(held, box, turn, HALF)


@gluon.jit
def _d_scores(
    LATER: gl.constexpr,  # how many products were started after these two
    pending_scores: gl.tensor,
    pending_d_weights: gl.tensor,
    rows: gl.tuple,
    first_key: gl.tensor,
    words: gl.tensor,
    stream: Ring,
    v_item: gl.tensor,
) -> gl.tensor:
    """The gradient of a tile's scores, from the running products q kᵀ and d_out vᵀ."""
    log_sum, mean, scale, edges = rows
    scores = warpgroup_mma_wait(LATER + 1, [pending_scores])
    weights = line.hide(gl.exp2((scores - log_sum[:, None]) * scale), 0.0, edges, first_key)
    d_weights = warpgroup_mma_wait(LATER, [pending_d_weights])
    line.release(stream, v_item)
    return weights * (dropped(d_weights, words) - mean[:, None])
