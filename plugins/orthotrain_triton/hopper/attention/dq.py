"""How the tasks of backward.py add up a head's dq, always in the same order.

Each task has a share of the dq of every tile of queries that sees its keys. The tasks that share a
tile are consecutive, and add to its fp32 sum in the order of their keys. The first stores its
share, so the sums need no clearing. The last reads the sum and writes dq, so they need no casting.
Each sum has a *mark*: the first key that is not in it yet.

A warp group takes half of the channels. It leaves its share in a *tray* in shared memory and goes
on, while a warp of its own, the *writer*, waits for the mark and moves the tray. `load` counts what
a tray has carried. One more warp writes the marks, since their fence takes about half a step.

This can't deadlock. A task waits only for one with an earlier ticket, and only a running program
draws a ticket. A program does its tasks in order, so the earliest unfinished one never waits.
"""

from typing import Any, NamedTuple

import triton
import triton.experimental.gluon.language as gl
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from orthotrain_triton.flash.sight import OF_KEYS, Sight, tiles_seen
from orthotrain_triton.flash.tiles import padded
from orthotrain_triton.hopper.attention import pipeline as line
from orthotrain_triton.hopper.attention.pipeline import ROWS, Ring, Task, Work
from orthotrain_triton.hopper.releases import async_add, async_store, barrier, reinterpret

# A share is 64 × 64, but lies in a tray and in the sums as the threads hold it, in this shape.
TRAY_ROWS, TRAY_COLUMNS = gl.constexpr(16), gl.constexpr(256)
_IN_TRAY = gl.constexpr(gl.BlockedLayout([1, 4], [1, 32], [2, 2], [1, 0]))

# Gluon has none of these. The proxy fence orders the bulk copies that follow the mark.
_READ_MARK = gl.constexpr("ld.acquire.gpu.global.b32 $0, [$1]; fence.proxy.async.global;")
_WRITE_MARK = gl.constexpr("st.release.gpu.global.b32 [$1], $2;")
_AWAIT_WRITES = gl.constexpr("cp.async.bulk.wait_group 0;")  # `store_wait` awaits only the reads


class Trays(NamedTuple):
    """A tray for each warp group, and the barriers that pass its loads on."""

    tiles: Any
    emptied: Any  # and before a last share, the other shares are all in the sum
    filled: Any
    landed: Any  # a ring of barriers: full once both halves of a share are in the sum


@gluon.jit
def trays_of(sums: gl.tensor) -> Trays:
    tiles = gl.allocate_shared_memory(gl.float32, [2, TRAY_ROWS, TRAY_COLUMNS], sums.layout)
    landed = Ring(tiles, line.barriers(2, 2), line.barriers(2, 1))
    return Trays(tiles, line.barriers(2, 1), line.barriers(2, 1), landed)


@triton.jit
def queries_of(start: tl.tensor, sample: tl.tensor, sight: Sight) -> tl.tuple:
    """A task's `begin`, `end`, `first_from` and `last_until`, from its first key.

    Queries that see no key are given to a task as well, so that it writes their dq of zero.
    """
    begin, _, _, end = tiles_seen(OF_KEYS, start, sample, sight, 2 * ROWS, ROWS)
    first_from, last_until = 0, tl.cdiv(sight.queries, ROWS) * ROWS
    if start > 0:
        first_from = tiles_seen(OF_KEYS, start - 2 * ROWS, sample, sight, 2 * ROWS, ROWS)[3]
    else:
        begin = 0
    if start + 2 * ROWS < sight.keys:
        last_until = tiles_seen(OF_KEYS, start + 2 * ROWS, sample, sight, 2 * ROWS, ROWS)[0]
    return begin, tl.maximum(end, last_until), first_from, last_until


@gluon.jit
def sum_of(work: Work, task: Task, first_query: gl.tensor, member: gl.tensor) -> gl.tensor:
    """The number of a tile's sum and mark. `member` counts the query heads of the task's group."""
    index = (task.sample * work.heads + task.head) * work.group + member
    return index * (padded(work.sight.queries) // ROWS) + first_query // ROWS


# The warp groups' side.


@gluon.jit
def hand_over(
    HALF: gl.constexpr,
    given: gl.tuple,
    load: gl.tensor,
    task: Task,
    tile: gl.tuple,
    share: gl.tensor,
    DTYPE: gl.constexpr,
) -> gl.tensor:
    """Leave a share in the tray or, if it is the last, dq itself. Gives the next load's number.

    `tile` is the share's first query and `sum_of`. A first query of -1 stands for no share.
    """
    trays, sums, factor = given
    first_query, at = tile
    if first_query >= 0:
        tray = empty_tray(HALF, trays, load)
        # A row is (warp, register, lane), and a column is (register, lane, register).
        values = share.reshape([4, 2, 8, 8, 4, 2]).permute((3, 0, 2, 4, 1, 5))
        values = gl.convert_layout(values.reshape(tray.shape), _IN_TRAY, True)
        if first_query < task.last_until:
            if first_query < task.first_from:
                row = gl.arange(0, TRAY_ROWS, gl.SliceLayout(1, _IN_TRAY))[:, None]
                column = gl.arange(0, TRAY_COLUMNS, gl.SliceLayout(0, _IN_TRAY))[None, :]
                mine = sums + (2 * at + HALF).to(gl.int64) * (ROWS * ROWS)
                values += gl.load(mine + (row * TRAY_COLUMNS + column), cache_modifier=".cg")
            total = values.reshape([8, 4, 8, 4, 2, 2]).permute((1, 4, 2, 0, 3, 5))
            total = gl.convert_layout(total.reshape(share.shape), share.type.layout, True)
            halves = reinterpret(tray, DTYPE, [2, ROWS, ROWS], gl.NVMMASharedLayout(128, 16))
            halves.index(0).store((total * factor).to(DTYPE))
        else:
            tray.store(values)
        line.publish(trays.filled.index(HALF))
        load += 1
    return load


@gluon.jit
def empty_tray(HALF: gl.constexpr, trays: Trays, load: gl.tensor) -> gl.shared_memory_descriptor:
    mbarrier.wait(trays.emptied.index(HALF), load & 1)
    return trays.tiles.index(HALF)


# The other warps' side.


@gluon.jit
def write_gradients(
    HALF: gl.constexpr, work: Work, held: Ring, box: gl.tensor, trays: Trays, targets: gl.tuple
) -> None:
    """A task's loads are its shares of dq and then its dv. Its dk comes in the held tile."""
    dq, dk, dv, sums, marks = targets
    tray = trays.tiles.index(HALF)
    emptied, filled = trays.emptied.index(HALF), trays.filled.index(HALF)
    turn, load, landed = 0, 0, 0
    task = line.read_task(held, box, turn, 0)
    while task.sample >= 0:
        for first_query in range(task.end - ROWS, task.begin - ROWS, -ROWS):
            for member in range(work.group):
                at = sum_of(work, task, first_query, member)
                first, last = first_query >= task.first_from, first_query < task.last_until
                if not last:
                    mbarrier.arrive(emptied)
                mark = gl.where(first, task.start, -1)
                while mark != task.start:
                    mark = _assemble(_READ_MARK, "=r,l", (marks + at,))
                if last:
                    tma.store_wait(0)
                    mbarrier.arrive(emptied)

                mbarrier.wait(filled, load & 1)
                if last:
                    place = task.sample, task.head * work.group + member, first_query, HALF * ROWS
                    halves = reinterpret(tray, dq.dtype, [2, 1, 1, ROWS, ROWS], dq.layout)
                    async_store(dq, place, halves.index(0))
                else:
                    if first:
                        async_store(sums, [TRAY_ROWS * (2 * at + HALF), 0], tray)
                    else:
                        async_add(sums, [TRAY_ROWS * (2 * at + HALF), 0], tray)
                    _assemble(_AWAIT_WRITES, "=r", ())
                    line.await_room(trays.landed, landed)
                    barrier()
                    mbarrier.arrive(trays.landed.full.index(landed & 1))
                    landed += 1
                load += 1

        tma.store_wait(0)
        mbarrier.arrive(emptied)
        mbarrier.wait(filled, load & 1)
        keys = task.sample, task.head, task.start + HALF * ROWS, 0
        async_store(dv, keys, reinterpret(tray, dv.dtype, dv.block_type.shape, dv.layout))
        async_store(dk, keys, held.tiles.index(2 * (turn & 1) + HALF))
        tma.store_wait(0)
        line.release(held, turn)
        turn, load = turn + 1, load + 1
        task = line.read_task(held, box, turn, 0)


@gluon.jit
def write_marks(work: Work, held: Ring, box: gl.tensor, trays: Trays, marks: gl.tensor) -> None:
    turn, landed = 0, 0
    task = line.read_task(held, box, turn, 0)
    while task.sample >= 0:
        line.release(held, turn)
        for first_query in range(task.end - ROWS, task.last_until - ROWS, -ROWS):
            for member in range(work.group):
                mark = marks + sum_of(work, task, first_query, member)
                line.await_arrival(trays.landed, landed)
                line.release(trays.landed, landed)
                _assemble(_WRITE_MARK, "=r,l,r", (mark, task.start + 2 * ROWS))
                landed += 1
        turn += 1
        task = line.read_task(held, box, turn, 0)


@gluon.jit
def _assemble(TEXT: gl.constexpr, CONSTRAINTS: gl.constexpr, operands: gl.tuple) -> gl.tensor:
    return gl.inline_asm_elementwise(TEXT, CONSTRAINTS, operands, gl.int32, False, 1)
