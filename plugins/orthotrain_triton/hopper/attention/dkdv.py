"""The gradients of k and v, for Hopper. As in flash/backward.py, each sum has one writer."""

import triton.experimental.gluon.language as gl
from triton.experimental import gluon
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from orthotrain_triton.flash.backward import LN2
from orthotrain_triton.flash.dropout import wrap_of
from orthotrain_triton.flash.sight import OF_KEYS, Sight
from orthotrain_triton.flash.tiles import SIZES
from orthotrain_triton.hopper.attention import pipeline as line
from orthotrain_triton.hopper.attention.dropout import dropped_transposed
from orthotrain_triton.hopper.attention.pipeline import ROWS, Ring, Work
from orthotrain_triton.hopper.releases import async_load


@gluon.jit(do_not_specialize=[*SIZES, "group", "tickets"])
def dkdv_kernel(
    q: gl.tensor,
    k: gl.tensor,
    v: gl.tensor,
    d_out: gl.tensor,
    dk: gl.tensor,
    dv: gl.tensor,
    log_sums: gl.tensor,
    means: gl.tensor,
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
    sight = Sight(queries, keys, lead, window, table)
    work = Work(counter, tickets, heads // group, band, group, sight)
    SLOTS: gl.constexpr = 6 if bits is None else 5  # as many as fit in shared memory
    held, box, stream = line.ring_of(k, 8, 2), line.mailbox(), line.ring_of(q, SLOTS, SLOTS)
    QUERIES: gl.constexpr = q.block_type.shape[2]
    stats = gl.allocate_shared_memory(gl.float32, [SLOTS, 1, QUERIES], log_sums.layout)
    if bits is None:
        words: gl.constexpr = None
    else:
        words = gl.allocate_shared_memory(gl.int32, [2 * SLOTS, 2, QUERIES], bits.layout)
    sources = q, k, v, d_out, log_sums, means, bits, spans
    given = stats, words, dk, dv, keep_scale, scale
    gl.warp_specialize(
        [
            (_sum_dkdv, (0, work, held, box, stream, given)),
            (_sum_dkdv, (1, work, held, box, stream, given)),
            (_load_queries, (work, held, box, stream, stats, words, sources)),
        ],
        [4, 1],  # warps and registers, of all but the first
        [240, 24],
    )


@gluon.jit
def _load_queries(
    work: Work,
    held: Ring,
    box: gl.tensor,
    stream: Ring,
    stats: gl.tensor,
    words: gl.tensor,
    sources: gl.tuple,
) -> None:
    """A tile of q comes with its log sums and its mask, and a tile of d_out with its means."""
    q, k, v, d_out, log_sums, means, bits, spans = sources
    QUERIES: gl.constexpr = q.block_type.shape[2]
    ROW_BYTES: gl.constexpr = 4 * QUERIES
    BESIDE_Q: gl.constexpr = ROW_BYTES if bits is None else 5 * ROW_BYTES
    turn, item = 0, 0
    task = line.draw_task(OF_KEYS, work, held, box, turn, QUERIES)
    while task.sample >= 0:
        line.hold(held, turn, (k, v), task)
        for head in range(task.head * work.group, (task.head + 1) * work.group):
            index = task.sample * work.heads * work.group + head
            for first_query in range(task.begin, task.end, QUERIES):
                full = line.send(stream, item, q, task.sample, head, first_query, BESIDE_Q)
                slot = line.slot_of(stream, item)
                async_load(log_sums, [index, first_query], full, stats.index(slot))
                if bits is not None:
                    row = index * spans + (task.start // 32 & wrap_of(spans, work.sight.keys))
                    for half in gl.static_range(2):
                        async_load(
                            bits, [row + 2 * half, first_query], full, words.index(2 * slot + half)
                        )
                full = line.send(stream, item + 1, d_out, task.sample, head, first_query, ROW_BYTES)
                slot = line.slot_of(stream, item + 1)
                async_load(means, [index, first_query], full, stats.index(slot))
                item += 2
        turn += 1
        task = line.draw_task(OF_KEYS, work, held, box, turn, QUERIES)


@gluon.jit
def _sum_dkdv(
    HALF: gl.constexpr, work: Work, held: Ring, box: gl.tensor, stream: Ring, given: gl.tuple
) -> None:
    """The stream is tiles of q and d_out in turn, head by head. Scores are (keys, queries)."""
    stats, words, dk, dv, keep_scale, scale = given
    DIM: gl.constexpr = stream.tiles.shape[4]
    QUERIES: gl.constexpr = stream.tiles.shape[3]
    layout: gl.constexpr = line.product_layout(QUERIES)
    turn, item = 0, 0
    task = line.read_task(held, box, turn, HALF)
    while task.sample >= 0:
        begin, end, edges = line.part_seen(OF_KEYS, work.sight, task, QUERIES)
        dk_sum = gl.zeros([ROWS, DIM], gl.float32, line.product_layout(DIM))
        dv_sum = gl.zeros([ROWS, DIM], gl.float32, line.product_layout(DIM))
        for _ in range(work.group):
            item = line.let_pass(stream, item, 2 * ((begin - task.begin) // QUERIES))
            for first_query in range(begin, end, QUERIES):
                q_tile, grad = line.receive(stream, item), line.receive(stream, item + 1)
                # This equals `turn`, but the compiler can't tell. Otherwise it would work out the
                # held tiles' 16 addresses before the loop, with no registers to keep them in.
                same_turn = turn + (first_query >> 31)
                scores = line.start_product(line.held_tile(held, same_turn, HALF, 0), q_tile)
                d_weights = line.start_product(line.held_tile(held, same_turn, HALF, 1), grad)
                log_sum = stats.index(line.slot_of(stream, item)).load(layout)
                scores = warpgroup_mma_wait(1, [scores])
                weights = gl.exp2((scores - log_sum) * scale)
                weights = line.hide(weights, 0.0, edges, first_query)
                mean = stats.index(line.slot_of(stream, item + 1)).load(layout)
                d_weights = warpgroup_mma_wait(0, [d_weights])
                if words is None:
                    kept, d_scores = weights, weights * (d_weights - mean)
                else:
                    kept = dropped_transposed(
                        weights, words.index(2 * line.slot_of(stream, item) + HALF)
                    )
                    d_scores = kept * d_weights - weights * mean
                kept, d_scores = line.as_operand(kept, stream), line.as_operand(d_scores, stream)
                adding_dk = warpgroup_mma(d_scores, q_tile, dk_sum, is_async=True)
                adding_dv = warpgroup_mma(kept, grad, dv_sum, is_async=True)
                dk_sum, d_scores = warpgroup_mma_wait(1, [adding_dk, d_scores])
                line.release(stream, item)
                dv_sum, kept = warpgroup_mma_wait(0, [adding_dv, kept])
                line.release(stream, item + 1)
                item += 2
            item = line.let_pass(stream, item, 2 * ((task.end - end) // QUERIES))

        results = dk_sum * (keep_scale * scale * LN2), dv_sum * keep_scale
        line.write_back(held, turn, HALF, (dk, dv), results, task)
        turn += 1
        task = line.read_task(held, box, turn, HALF)
