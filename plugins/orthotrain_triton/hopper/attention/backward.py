"""The backward kernel for Hopper, with the formulas of flash/backward.py in five products a tile.

A task holds keys and values, and sums their dk and dv in registers. Its shares of dq are added up
as dq.py says. It takes the queries from the last to the first, so that it meets each tile a little
after the task before it did, and seldom waits for that one.
"""

import triton
import triton.experimental.gluon.language as gl
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from orthotrain_triton.flash.backward import LN2
from orthotrain_triton.flash.dropout import wrap_of
from orthotrain_triton.flash.sight import OF_KEYS, Sight
from orthotrain_triton.flash.tiles import SIZES, padded, read, tiles_of
from orthotrain_triton.hopper.attention import pipeline as line
from orthotrain_triton.hopper.attention.dq import (
    empty_tray,
    hand_over,
    queries_of,
    sum_of,
    trays_of,
    write_gradients,
    write_marks,
)
from orthotrain_triton.hopper.attention.dropout import dropped_transposed
from orthotrain_triton.hopper.attention.pipeline import ROWS, Ring, Task, Work
from orthotrain_triton.hopper.releases import async_load, barrier, reinterpret
from orthotrain_triton.launching import Heads, from_the_end


@triton.jit(do_not_specialize=["heads", "queries"])
def prepare_kernel(
    d_out: Heads,
    out: Heads,
    means: tl.tensor,
    marks: tl.tensor,
    counter: tl.tensor,
    keep_scale: tl.tensor,
    heads: tl.tensor,
    queries: tl.tensor,
    DIM: tl.constexpr,
) -> None:
    """A program finds the means of a tile of queries, and clears its mark."""
    tiles, task = padded(queries) // ROWS, from_the_end()
    sample, tile, head = task // heads // tiles, task // heads % tiles, task % heads
    sample, head = sample.to(tl.int64), head.to(tl.int64)
    grad = read(tiles_of(d_out, sample, head, ROWS, 128), tile * ROWS, queries, DIM)
    mixed = read(tiles_of(out, sample, head, ROWS, 128), tile * ROWS, queries, DIM)
    mean = tl.sum(grad.to(tl.float32) * mixed.to(tl.float32), 1) / tl.maximum(keep_scale, 1.0)
    at = (sample * heads + head) * tiles + tile
    tl.store(means + at * ROWS + tl.arange(0, ROWS), mean)
    tl.store(marks + at, 0)
    tl.store(counter, 0, task == 0)


@gluon.jit(do_not_specialize=[*SIZES, "group", "tickets"])
def backward_kernel(
    q: gl.tensor,
    k: gl.tensor,
    v: gl.tensor,
    d_out: gl.tensor,
    dq: gl.tensor,
    dk: gl.tensor,
    dv: gl.tensor,
    log_sums: gl.tensor,
    means: gl.tensor,
    sums: gl.tensor,
    sums_pointer: gl.tensor,
    marks: gl.tensor,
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
    SLOTS: gl.constexpr = 5 if bits is None else 4  # as many as fit in shared memory
    held, box, stream = line.ring_of(k, 4, 2, 3), line.mailbox(), line.ring_of(q, SLOTS, SLOTS)
    values = line.ring_of(v, 2, 1)  # one set does, since a task is done with them early
    stats = gl.allocate_shared_memory(gl.float32, [SLOTS, 1, ROWS], log_sums.layout)
    if bits is None:
        words: gl.constexpr = None
    else:
        words = gl.allocate_shared_memory(gl.int32, [SLOTS, 2, ROWS], bits.layout)
    exchange = gl.allocate_shared_memory(q.dtype, [2, ROWS, ROWS], gl.NVMMASharedLayout(128, 16))
    baton, trays = line.barriers(2, 1), trays_of(sums)
    loaded = values, stream, stats, words
    given = exchange, baton, trays, sums_pointer, keep_scale, scale
    targets = dq, dk, dv, sums, marks
    gl.warp_specialize(
        [
            (_differentiate, (0, work, held, box, loaded, given)),
            (_differentiate, (1, work, held, box, loaded, given)),
            (_load, (work, held, box, loaded, (q, k, v, d_out, log_sums, means, bits, spans))),
            (write_gradients, (0, work, held, box, trays, targets)),
            (write_gradients, (1, work, held, box, trays, targets)),
            (write_marks, (work, held, box, trays, marks)),
        ],
        [4, 1, 1, 1, 1],  # warps and registers, of all but the first
        [240, 24, 24, 24, 24],
    )


@gluon.jit
def _load(work: Work, held: Ring, box: gl.tensor, loaded: gl.tuple, sources: gl.tuple) -> None:
    """A tile of d_out comes with its means, and then a tile of q with its log sums and its mask."""
    values, stream, stats, words = loaded
    q, k, v, d_out, log_sums, means, bits, spans = sources
    ROW_BYTES: gl.constexpr = 4 * ROWS
    BESIDE_Q: gl.constexpr = ROW_BYTES if bits is None else 5 * ROW_BYTES
    turn, item = 0, 0
    task = _draw_task(work, held, box, turn)
    while task.sample >= 0:
        line.hold(held, turn, k, task)
        line.await_room(values, turn)
        line.hold(values, turn, v, task)
        for first_query in range(task.end - ROWS, task.begin - ROWS, -ROWS):
            for head in range(task.head * work.group, (task.head + 1) * work.group):
                index = task.sample * work.heads * work.group + head
                full = line.send(stream, item, d_out, task.sample, head, first_query, ROW_BYTES)
                slot = line.slot_of(stream, item)
                async_load(means, [index, first_query], full, stats.index(slot))
                full = line.send(stream, item + 1, q, task.sample, head, first_query, BESIDE_Q)
                slot = line.slot_of(stream, item + 1)
                async_load(log_sums, [index, first_query], full, stats.index(slot))
                if bits is not None:
                    row = index * spans + (task.start // 32 & wrap_of(spans, work.sight.keys))
                    for half in gl.static_range(2):
                        mine = words.index((item & 2) + half)
                        async_load(bits, [row + 2 * half, first_query], full, mine)
                item += 2
        turn += 1
        task = _draw_task(work, held, box, turn)


@gluon.jit
def _draw_task(work: Work, held: Ring, box: gl.tensor, turn: gl.tensor) -> Task:
    sight = work.sight
    # The documents' table would sort the tickets by their work, but dq needs the keys in order.
    in_order = Sight(sight.queries, sight.keys, sight.lead, sight.window, None)
    start, sample, head, found = line.draw_ticket(OF_KEYS, work, in_order)
    begin, end, first_from, last_until = queries_of(start, sample, sight)
    sample = gl.where(found, sample, -1).to(gl.int32)
    task = Task(sample, head, start, begin, end, first_from, last_until)
    line.post(held, box, turn, task)
    return task


@gluon.jit
def _differentiate(
    HALF: gl.constexpr, work: Work, held: Ring, box: gl.tensor, loaded: gl.tuple, given: gl.tuple
) -> None:
    """A step takes a tile of queries. Scores are (keys, queries).

    A share of dq needs both warp groups' d_scores, which they leave in `exchange`. They use that
    in turn, passing a baton, which also keeps one's arithmetic beside the other's products. So the
    first warp group, being half a step ahead, finds each share a step late.
    """
    values, stream, stats, words = loaded
    exchange, baton, trays, sums, keep_scale, scale = given
    DIM: gl.constexpr = stream.tiles.shape[4]
    DTYPE: gl.constexpr = stream.tiles.dtype
    layout: gl.constexpr = line.product_layout(ROWS)
    factor = keep_scale * scale * LN2
    for_dq = trays, sums, factor
    turn, step, load = 0, 0, 0
    task = line.read_task(held, box, turn, HALF)
    while task.sample >= 0:
        edges = _edges(work.sight, task)
        dk_sum = gl.zeros([ROWS, DIM], gl.float32, line.product_layout(DIM))
        dv_sum = gl.zeros([ROWS, DIM], gl.float32, line.product_layout(DIM))
        previous = -1, 0
        line.await_arrival(values, turn)
        if task.begin == task.end:
            line.release(values, turn)
        for first_query in range(task.end - ROWS, task.begin - ROWS, -ROWS):
            for member in range(work.group):
                item = 2 * step
                # The compiler can't tell that this is 0. Otherwise it would work out the held
                # tiles' addresses before the loop, with no registers to keep them in.
                zero = step >> 31
                q_tile = line.receive(stream, item + 1)
                scores = line.start_product(line.held_tile(held, turn, HALF + zero), q_tile)
                grad = line.receive(stream, item)
                d_weights = line.start_product(line.held_tile(values, turn, HALF + zero), grad)
                log_sum = stats.index(line.slot_of(stream, item + 1)).load(layout)
                scores = warpgroup_mma_wait(1, [scores])
                weights = line.hide(gl.exp2((scores - log_sum) * scale), 0.0, edges, first_query)
                mean = stats.index(line.slot_of(stream, item)).load(layout)
                d_weights = warpgroup_mma_wait(0, [d_weights])
                if words is None:
                    kept, d_scores = weights, weights * (d_weights - mean)
                else:
                    kept = dropped_transposed(weights, words.index((item & 2) + HALF))
                    d_scores = kept * d_weights - weights * mean
                kept, d_scores = line.as_operand(kept, stream), d_scores.to(DTYPE)
                operand = line.as_operand(d_scores, stream)
                adding_dv = warpgroup_mma(kept, grad, dv_sum, is_async=True)
                if (first_query == task.begin) & (member == work.group - 1):
                    line.release(values, turn)

                _take_baton(HALF, baton, step + turn)
                if HALF == 1:
                    exchange.index(HALF).store(d_scores)
                    fence_async_shared()
                    barrier()
                share = _start_share(HALF, held, turn, exchange, zero)
                adding_dk = warpgroup_mma(operand, q_tile, dk_sum, is_async=True)
                share, dv_sum, kept = warpgroup_mma_wait(1, [share, adding_dv, kept])
                line.release(stream, item)
                tile = first_query, sum_of(work, task, first_query, member)
                barrier()
                if HALF == 0:
                    exchange.index(HALF).store(d_scores)
                    line.publish(baton.index(HALF))
                    tile, previous = previous, tile
                else:
                    mbarrier.arrive(baton.index(HALF))
                load = hand_over(HALF, for_dq, load, task, tile, share, DTYPE)
                dk_sum, operand = warpgroup_mma_wait(0, [adding_dk, operand])
                line.release(stream, item + 1)
                step += 1

        dk, dv = (dk_sum * factor).to(DTYPE), (dv_sum * keep_scale).to(DTYPE)
        _take_baton(HALF, baton, step + turn)
        if HALF == 0:
            share = warpgroup_mma_wait(0, [_start_share(HALF, held, turn, exchange, step >> 31)])
        barrier()
        mbarrier.arrive(baton.index(HALF))
        if HALF == 0:
            load = hand_over(HALF, for_dq, load, task, previous, share, DTYPE)
        line.held_tile(held, turn, HALF).store(dk)  # both warp groups are done with the keys
        tray = empty_tray(HALF, trays, load)
        reinterpret(tray, DTYPE, [ROWS, DIM], gl.NVMMASharedLayout(128, 16)).store(dv)
        line.publish(trays.filled.index(HALF))
        turn, load = turn + 1, load + 1
        task = line.read_task(held, box, turn, HALF)


@gluon.jit
def _edges(sight: Sight, task: Task) -> gl.tuple:
    """For `hide`. Keys past the end are hidden too, since their weights could overflow into dq."""
    whole_begin, whole_end, first, stop = line.part_seen(OF_KEYS, sight, task, ROWS)[2]
    key = task.start + gl.arange(0, ROWS, stop.type.layout)
    whole_end = gl.where(task.start + ROWS > sight.keys, 0, whole_end)
    return whole_begin, whole_end, first, gl.where(key < sight.keys, stop, 0)


@gluon.jit
def _take_baton(HALF: gl.constexpr, baton: gl.tensor, passes: gl.tensor) -> None:
    """Each warp group passes it once a step and once a task. The first has it to begin with."""
    mbarrier.wait(baton.index(1 - HALF), passes & 1 ^ (1 - HALF))


@gluon.jit
def _start_share(
    HALF: gl.constexpr, held: Ring, turn: gl.tensor, exchange: gl.tensor, zero: gl.tensor
) -> gl.tensor:
    """d_scoresᵀ k in this warp group's half of the channels, left running."""
    share = gl.zeros([ROWS, ROWS], gl.float32, line.product_layout(ROWS))
    for half in gl.static_range(2):
        by_query = exchange.index(half + zero).permute((1, 0))
        k_tile = line.held_tile(held, turn, half + zero).slice(HALF * ROWS, ROWS, 1)
        share = warpgroup_mma(by_query, k_tile, share, use_acc=half == 1, is_async=True)
    return share
