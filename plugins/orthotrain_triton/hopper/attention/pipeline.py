"""What the three Hopper kernels share: one warp loads tiles, and two warp groups compute.

A program lasts for the whole launch, and draws tickets from a counter. A ticket names 128 tokens of
one head, 64 for each warp group. The tiles of those tokens are *held* in shared memory, while the
other side's tiles *stream* past them through a ring of slots. `turn` counts the tickets that a
program has taken, and `item` counts the tiles that it has streamed. There are two sets of held
tiles, so that the next turn's can load while this turn's are in use. Results are written out
through the held tiles' memory.

Each slot and each set has two barriers: `full` tells the warp groups that it is loaded, and `free`
tells the loader that both are done with it.
"""

from typing import Any, NamedTuple

import triton.experimental.gluon.language as gl
from triton.experimental import gluon
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from orthotrain_triton.flash.sight import OF_QUERIES, Sight, span, tiles_seen, tokens_of
from orthotrain_triton.hopper.releases import async_load, async_store

ROWS = gl.constexpr(64)  # of one warp group


class Ring(NamedTuple):
    """Tiles in shared memory, and their barriers."""

    tiles: Any
    full: Any
    free: Any


class Task(NamedTuple):
    """What one ticket stands for."""

    sample: Any  # -1 once the tickets have run out
    head: Any
    start: Any  # the first held token
    begin: Any  # the tokens that stream past
    end: Any


_FIELDS = gl.constexpr(len(Task._fields))


class Work(NamedTuple):
    """All the tickets of a launch."""

    counter: Any
    tickets: Any
    heads: Any  # that a sample has on this side
    band: Any
    group: Any  # query heads for each kv head
    sight: Any


@gluon.constexpr_function
def product_layout(columns: int) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 16])


@gluon.constexpr_function
def operand_layout(columns: int) -> gl.DotOperandLayout:
    """Of the left operand of a product that has this many columns."""
    return gl.DotOperandLayout(0, gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 16]), 2)


@gluon.jit
def ring_of(like: gl.tensor, TILES: gl.constexpr, SLOTS: gl.constexpr) -> Ring:
    """Room for TILES tiles of a descriptor, guarded as SLOTS slots."""
    shape: gl.constexpr = like.block_type.shape
    tiles = gl.allocate_shared_memory(like.dtype, [TILES, 1, 1, shape[2], shape[3]], like.layout)
    full = gl.allocate_shared_memory(gl.int64, [SLOTS, 1], mbarrier.MBarrierLayout())
    free = gl.allocate_shared_memory(gl.int64, [SLOTS, 1], mbarrier.MBarrierLayout())
    for slot in gl.static_range(SLOTS):
        mbarrier.init(full.index(slot), 1)
        mbarrier.init(free.index(slot), 2)
    return Ring(tiles, full, free)


@gluon.jit
def mailbox() -> gl.shared_memory_descriptor:
    """Where the loader leaves the task of each set of held tiles."""
    return gl.allocate_shared_memory(
        gl.int32, [2 * _FIELDS, 1], gl.SwizzledSharedLayout(1, 1, 1, [0])
    )


@gluon.jit
def slot_of(ring: Ring, item: gl.tensor) -> gl.tensor:
    return (item.to(gl.uint32) % ring.full.shape[0]).to(gl.int32)


@gluon.jit
def _lap(ring: Ring, item: gl.tensor) -> gl.tensor:
    """Whether the item is in an odd trip round the ring. A barrier is awaited by this parity."""
    return (item.to(gl.uint32) // ring.full.shape[0] & 1).to(gl.int32)


@gluon.jit
def _held_index(held: Ring, turn: gl.tensor, HALF: gl.constexpr, i: gl.constexpr) -> gl.tensor:
    return (2 * (turn & 1) + HALF) * (held.tiles.shape[0] // 4) + i


@gluon.jit
def _matrix(ring: Ring, index: gl.tensor) -> gl.shared_memory_descriptor:
    return ring.tiles.index(index).reshape([ring.tiles.shape[3], ring.tiles.shape[4]])


# The loader's side.


@gluon.jit
def draw_task(
    SIDE: gl.constexpr,
    work: Work,
    held: Ring,
    box: gl.tensor,
    turn: gl.tensor,
    THEIRS: gl.constexpr,
) -> Task:
    """Draw a ticket, and post its task. The warp groups read it once its tiles are in."""
    ticket = gl.atomic_add(work.counter, 1, sem="relaxed")
    valid = gl.minimum(ticket, work.tickets - 1)
    start, sample, head = tokens_of(
        SIDE, valid, work.tickets, work.heads, work.band, work.sight, 2 * ROWS
    )
    begin, _, _, end = tiles_seen(SIDE, start, sample, work.sight, 2 * ROWS, THEIRS)
    task = Task(
        gl.where(ticket == valid, sample, -1).to(gl.int32), head.to(gl.int32), start, begin, end
    )
    mbarrier.wait(held.free.index(turn & 1), _lap(held, turn) ^ 1)
    for i in gl.static_range(_FIELDS):
        field = gl.full([1], task[i], gl.int32, gl.BlockedLayout([1], [32], [1], [0]))
        box.index((turn & 1) * _FIELDS + i).store(field)
    mbarrier.arrive(held.full.index(turn & 1), pred=ticket != valid)
    return task


@gluon.jit
def hold(held: Ring, turn: gl.tensor, sources: gl.tuple, task: Task) -> None:
    """Load the task's own tiles: one of each source for each warp group."""
    full = held.full.index(turn & 1)
    mbarrier.expect(full, 2 * len(sources) * sources[0].block_type.nbytes)
    for half in gl.static_range(2):
        for i in gl.static_range(len(sources)):
            start = task.start + half * ROWS
            tile = held.tiles.index(_held_index(held, turn, half, i))
            async_load(sources[i], [task.sample, task.head, start, 0], full, tile)


@gluon.jit
def send(
    stream: Ring,
    item: gl.tensor,
    source: gl.tensor,
    sample: gl.tensor,
    head: gl.tensor,
    start: gl.tensor,
    MORE_BYTES: gl.constexpr = 0,
) -> gl.shared_memory_descriptor:
    """Load a tile into the ring. The caller loads MORE_BYTES under the barrier that is returned."""
    slot = slot_of(stream, item)
    mbarrier.wait(stream.free.index(slot), _lap(stream, item) ^ 1)
    full = stream.full.index(slot)
    mbarrier.expect(full, source.block_type.nbytes + MORE_BYTES)
    async_load(source, [sample, head, start, 0], full, stream.tiles.index(slot))
    return full


@gluon.jit
def load_keys(
    work: Work,
    held: Ring,
    box: gl.tensor,
    stream: Ring,
    own: gl.tuple,
    leading: gl.tuple,
    k: gl.tensor,
    v: gl.tensor,
) -> None:
    """The loader, where queries are held. `leading` streams first, one tile a warp group."""
    KEYS: gl.constexpr = k.block_type.shape[2]
    turn, item = 0, 0
    task = draw_task(OF_QUERIES, work, held, box, turn, KEYS)
    while task.sample >= 0:
        hold(held, turn, own, task)
        for i in gl.static_range(2 * len(leading)):
            send(stream, item, leading[i // 2], task.sample, task.head, task.start + i % 2 * ROWS)
            item += 1
        for first_key in range(task.begin, task.end, KEYS):
            send(stream, item, k, task.sample, task.head // work.group, first_key)
            send(stream, item + 1, v, task.sample, task.head // work.group, first_key)
            item += 2
        turn += 1
        task = draw_task(OF_QUERIES, work, held, box, turn, KEYS)


# The warp groups' side.


@gluon.jit
def read_task(held: Ring, box: gl.tensor, turn: gl.tensor, HALF: gl.constexpr) -> Task:
    """The task, with the first token of this warp group's half."""
    mbarrier.wait(held.full.index(turn & 1), _lap(held, turn))
    at = (turn & 1) * _FIELDS
    start = _read_field(box, at + 2) + HALF * ROWS
    return Task(
        _read_field(box, at),
        _read_field(box, at + 1),
        start,
        _read_field(box, at + 3),
        _read_field(box, at + 4),
    )


@gluon.jit
def _read_field(box: gl.tensor, index: gl.tensor) -> gl.tensor:
    return gl.max(box.index(index).load(gl.BlockedLayout([1], [32], [4], [0])), 0)


@gluon.jit
def held_tile(held: Ring, turn: gl.tensor, HALF: gl.constexpr, i: gl.constexpr) -> gl.tensor:
    return _matrix(held, _held_index(held, turn, HALF, i))


@gluon.jit
def receive(stream: Ring, item: gl.tensor) -> gl.shared_memory_descriptor:
    mbarrier.wait(stream.full.index(slot_of(stream, item)), _lap(stream, item))
    return tile_of(stream, item)


@gluon.jit
def tile_of(stream: Ring, item: gl.tensor) -> gl.shared_memory_descriptor:
    return _matrix(stream, slot_of(stream, item))


@gluon.jit
def release(stream: Ring, item: gl.tensor) -> None:
    mbarrier.arrive(stream.free.index(slot_of(stream, item)))


@gluon.jit
def let_pass(stream: Ring, item: gl.tensor, count: gl.tensor) -> gl.tensor:
    """Release items that only the other warp group needs, and give the number of the next."""
    for passing in range(item, item + count):
        receive(stream, passing)
        release(stream, passing)
    return item + count


@gluon.jit
def part_seen(SIDE: gl.constexpr, sight: Sight, task: Task, THEIRS: gl.constexpr) -> gl.tuple:
    """The begin and end of what this warp group sees of the stream, and `hide`'s edges."""
    sample = task.sample.to(gl.int64)
    begin, whole_begin, whole_end, end = tiles_seen(SIDE, task.start, sample, sight, ROWS, THEIRS)
    begin = gl.minimum(gl.maximum(begin, task.begin), task.end)
    token = task.start + gl.arange(0, ROWS, gl.SliceLayout(1, product_layout(THEIRS)))
    first, stop = span(SIDE, token, sample, sight)
    return begin, gl.maximum(begin, end), (whole_begin, whole_end, first, stop)


@gluon.jit
def hide(x: gl.tensor, hidden: gl.constexpr, edges: gl.tuple, start: gl.tensor) -> gl.tensor:
    """A tile whose columns count from `start`, with `hidden` outside each row's span."""
    whole_begin, whole_end, first, stop = edges
    if (start < whole_begin) | (start >= whole_end):
        # Bits 1 and 2 of a column's number depend on the thread. The rest are known at compile
        # time, so adding them last saves registers.
        column = gl.arange(0, x.shape[1], gl.SliceLayout(0, x.type.layout))[None, :]
        into = ((start - first)[:, None] + (column & 6)) + (column & -7)
        x = gl.where(
            into.to(gl.uint32) < gl.maximum(stop - first, 0).to(gl.uint32)[:, None], x, hidden
        )
    return x


@gluon.jit
def keep_order(stream: Ring, item: gl.tensor) -> None:
    """Stop the assembler from moving the wait for a product ahead of the work meant to overlap it.

    It moves nothing across a loop, and a wait for an item that has arrived is a loop of one pass.
    """
    receive(stream, item)


@gluon.jit
def start_product(a: gl.tensor, b: gl.shared_memory_descriptor) -> gl.tensor:
    """a bᵀ, left running."""
    unset = gl.full([ROWS, b.shape[0]], 0, gl.float32, product_layout(b.shape[0]))
    return hopper.warpgroup_mma(a, b.permute((1, 0)), unset, use_acc=False, is_async=True)


@gluon.jit
def as_operand(x: gl.tensor, like: gl.tensor) -> gl.tensor:
    """`x`, ready to multiply a tile of the ring `like`."""
    return gl.convert_layout(x.to(like.tiles.dtype), operand_layout(like.tiles.shape[4]))


@gluon.jit
def write_back(
    held: Ring,
    turn: gl.tensor,
    HALF: gl.constexpr,
    targets: gl.tuple,
    results: gl.tuple,
    task: Task,
) -> None:
    """Store the results by way of the held tiles, and then release those."""
    for i in gl.static_range(len(targets)):
        held_tile(held, turn, HALF, i).store(results[i].to(held.tiles.dtype))
    hopper.fence_async_shared()
    for i in gl.static_range(len(targets)):
        tile = held.tiles.index(_held_index(held, turn, HALF, i))
        async_store(targets[i], [task.sample, task.head, task.start, 0], tile)
    tma.store_wait(0)
    release(held, turn)
