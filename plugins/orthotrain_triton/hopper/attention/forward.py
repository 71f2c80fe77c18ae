"""The forward kernel for Hopper. One tile's softmax overlaps the previous tile's product with v."""

import triton.experimental.gluon.language as gl
from triton.experimental import gluon
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from orthotrain_triton.flash.sight import OF_QUERIES, Sight, tiles_seen
from orthotrain_triton.flash.tiles import SIZES, padded
from orthotrain_triton.hopper.attention import pipeline as line
from orthotrain_triton.hopper.attention.dropout import dropped, mask_words
from orthotrain_triton.hopper.attention.pipeline import ROWS, Ring, Task, Work
from orthotrain_triton.hopper.releases import async_store


@gluon.jit(do_not_specialize=[*SIZES, "group", "tickets"])
def forward_kernel(
    q: gl.tensor,
    k: gl.tensor,
    v: gl.tensor,
    out: gl.tensor,
    log_sums: gl.tensor,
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
    SLOTS: gl.constexpr = 5  # as many as fit in shared memory
    held, box, stream = line.ring_of(q, 4, 2), line.mailbox(), line.ring_of(k, SLOTS, SLOTS)
    given = out, log_sums, bits, spans, keep_scale, scale
    gl.warp_specialize(
        [
            (_attend, (0, work, held, box, stream, given)),
            (_attend, (1, work, held, box, stream, given)),
            (_load, (work, held, box, stream, q, k, v)),
        ],
        [4, 1],  # warps and registers, of all but the first
        [232, 40],
    )


@gluon.jit
def _load(
    work: Work, held: Ring, box: gl.tensor, stream: Ring, q: gl.tensor, k: gl.tensor, v: gl.tensor
) -> None:
    KEYS: gl.constexpr = k.block_type.shape[2]
    turn, item = 0, 0
    task = _draw_task(work, held, box, turn, KEYS)
    while task.sample >= 0:
        line.hold(held, turn, q, task)
        for first_key in range(task.begin, task.end, KEYS):
            line.send(stream, item, k, task.sample, task.head // work.group, first_key)
            line.send(stream, item + 1, v, task.sample, task.head // work.group, first_key)
            item += 2
        turn += 1
        task = _draw_task(work, held, box, turn, KEYS)


@gluon.jit
def _draw_task(work: Work, held: Ring, box: gl.tensor, turn: gl.tensor, KEYS: gl.constexpr) -> Task:
    start, sample, head, found = line.draw_ticket(OF_QUERIES, work, work.sight)
    begin, _, _, end = tiles_seen(OF_QUERIES, start, sample, work.sight, 2 * ROWS, KEYS)
    task = Task(gl.where(found, sample, -1).to(gl.int32), head, start, begin, end, end, begin)
    line.post(held, box, turn, task)
    return task


@gluon.jit
def _attend(
    HALF: gl.constexpr, work: Work, held: Ring, box: gl.tensor, stream: Ring, given: gl.tuple
) -> None:
    """The stream is a tile of k, then its tile of v, and so on."""
    out, log_sums, bits, spans, keep_scale, scale = given
    KEYS: gl.constexpr = stream.tiles.shape[3]
    DIM: gl.constexpr = stream.tiles.shape[4]
    by_row: gl.constexpr = gl.SliceLayout(1, line.product_layout(KEYS))
    turn, item = 0, 0
    task = line.read_task(held, box, turn, HALF)
    while task.sample >= 0:
        start, index = task.start, task.sample.to(gl.int64) * work.heads + task.head
        begin, end, edges = line.part_seen(OF_QUERIES, work.sight, task, KEYS)
        q_tile = line.held_tile(held, turn, HALF)
        mixed = gl.zeros([ROWS, DIM], gl.float32, line.product_layout(DIM))
        top = gl.full([ROWS], -3e38, gl.float32, by_row)  # finite, in case a row sees no key
        total = gl.zeros([ROWS], gl.float32, by_row)

        item = _let_pass(stream, item, 2 * ((begin - task.begin) // KEYS))
        if begin < end:
            scores = line.start_product(q_tile, line.receive(stream, item))
            words = mask_words(bits, spans, work.sight, index, start, begin, KEYS)
            scores = warpgroup_mma_wait(0, [scores])
            line.release(stream, item)
            weights, top, total, shrink = _softmax_step(scores, top, total, scale, edges, begin)
            weights = dropped(weights, words)
            kept = line.as_operand(weights, stream)
            _release_previous(held, turn)
            for first_key in range(begin + KEYS, end, KEYS):
                running = line.start_product(q_tile, line.receive(stream, item + 2))
                words = mask_words(bits, spans, work.sight, index, start, first_key, KEYS)
                mixed = _by_row(mixed, shrink)
                mixing = warpgroup_mma(kept, line.receive(stream, item + 1), mixed, is_async=True)
                scores = warpgroup_mma_wait(1, [running])
                line.release(stream, item + 2)
                weights, top, total, shrink = _softmax_step(
                    scores, top, total, scale, edges, first_key
                )
                weights = dropped(weights, words)
                _keep_order(stream, item + 1)
                mixed, kept, weights, total = warpgroup_mma_wait(0, [mixing, kept, weights, total])
                line.release(stream, item + 1)
                kept = line.as_operand(weights, stream)
                item += 2
            mixed = warpgroup_mma(kept, line.receive(stream, item + 1), _by_row(mixed, shrink))
            line.release(stream, item + 1)
            item += 2
        else:
            _release_previous(held, turn)
        item = _let_pass(stream, item, 2 * ((task.end - end) // KEYS))

        total = gl.where(total == 0, 1.0, total)
        at = log_sums + index * padded(work.sight.queries) + start + gl.arange(0, ROWS, by_row)
        gl.store(at, top + gl.log2(total) / scale)
        mixed = _by_row(mixed, keep_scale / total)
        q_tile.store(mixed.to(q_tile.dtype))
        fence_async_shared()
        place = task.sample, task.head, start, 0
        async_store(out, place, held.tiles.index(2 * (turn & 1) + HALF))
        turn += 1
        task = line.read_task(held, box, turn, HALF)
    tma.store_wait(0)


@gluon.jit
def _release_previous(held: Ring, turn: gl.tensor) -> None:
    """The previous task's output leaves its held tile while this task begins."""
    if turn > 0:
        tma.store_wait(0)
        line.release(held, turn - 1)


@gluon.jit
def _let_pass(stream: Ring, item: gl.tensor, count: gl.tensor) -> gl.tensor:
    """Release items that only the other warp group needs, and give the number of the next."""
    for passing in range(item, item + count):
        line.await_arrival(stream, passing)
        line.release(stream, passing)
    return item + count


@gluon.jit
def _softmax_step(
    scores: gl.tensor,
    top: gl.tensor,
    total: gl.tensor,
    scale: gl.tensor,
    edges: gl.tuple,
    first_key: gl.tensor,
) -> gl.tuple:
    """One step of the online softmax: weights, a new top and total, and the old sums' factor."""
    scores = line.hide(scores, -float("inf"), edges, first_key)
    new_top = gl.maximum(top, gl.max(scores, 1))
    # Subtract, then scale: one fused multiply-add would overflow on huge scores.
    weights = gl.exp2((scores - new_top[:, None]) * scale)
    shrink = gl.exp2((top - new_top) * scale)
    return weights, new_top, total * shrink + gl.sum(weights, 1), shrink


@gluon.jit
def _by_row(x: gl.tensor, factors: gl.tensor) -> gl.tensor:
    return x * gl.convert_layout(factors, gl.SliceLayout(1, x.type.layout), True)[:, None]


@gluon.jit
def _keep_order(stream: Ring, item: gl.tensor) -> None:
    """Stop the assembler from moving the wait for a product ahead of the work meant to overlap it.

    It moves nothing across a loop, and a wait for an item that has arrived is a loop of one pass.
    """
    line.await_arrival(stream, item)
