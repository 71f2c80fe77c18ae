"""What attention's two Hopper kernels share: one warp loads tiles, and two warp groups compute.

A program lasts for the whole launch, and draws tickets from a counter. A ticket names 128 tokens of
one head, 64 for each warp group. The tiles of those tokens are *held* in shared memory, while the
other side's tiles *stream* past them through a ring of slots. `turn` counts the tickets that a
program has taken, and `item` counts the tiles that it has streamed. There are two sets of held
tiles, so that the next turn's can load while this turn's are in use. Results are written out
through the held tiles' memory.

Each slot and each set has two barriers: `full` tells the warp groups that it is loaded, and `free`
tells the loader that all are done with it.
"""

from typing import Any, NamedTuple

import triton.experimental.gluon.language as gl
from triton.experimental import gluon
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from orthotrain_triton.flash.sight import Sight, span, tiles_seen, tokens_of
from orthotrain_triton.hopper.releases import async_load, barrier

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
    first_from: Any  # in backward, no earlier task meets the queries from this one on
    last_until: Any  # and no later task meets those before this one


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
def ring_of(
    like: gl.tensor, TILES: gl.constexpr, SLOTS: gl.constexpr, USERS: gl.constexpr = 2
) -> Ring:
    """Room for TILES tiles of a descriptor, guarded as SLOTS slots that USERS release."""
    shape: gl.constexpr = like.block_type.shape
    tiles = gl.allocate_shared_memory(like.dtype, [TILES, 1, 1, shape[2], shape[3]], like.layout)
    return Ring(tiles, barriers(SLOTS, 1), barriers(SLOTS, USERS))


@gluon.jit
def barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr) -> gl.shared_memory_descriptor:
    made = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for i in gl.static_range(COUNT):
        mbarrier.init(made.index(i), ARRIVALS)
    return made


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
def _matrix(ring: Ring, index: gl.tensor) -> gl.shared_memory_descriptor:
    return ring.tiles.index(index).reshape([ring.tiles.shape[3], ring.tiles.shape[4]])


# The loader's side.


@gluon.jit
def draw_ticket(SIDE: gl.constexpr, work: Work, sight: Sight) -> gl.tuple:
    """The next task's (first token, sample, head), and whether there is one."""
    ticket = gl.atomic_add(work.counter, 1, sem="relaxed")
    valid = gl.minimum(ticket, work.tickets - 1)
    start, sample, head = tokens_of(
        SIDE, valid, work.tickets, work.heads, work.band, sight, 2 * ROWS
    )
    return start, sample, head.to(gl.int32), ticket == valid


@gluon.jit
def await_room(ring: Ring, item: gl.tensor) -> None:
    mbarrier.wait(ring.free.index(slot_of(ring, item)), _lap(ring, item) ^ 1)


@gluon.jit
def post(held: Ring, box: gl.tensor, turn: gl.tensor, task: Task) -> None:
    """Leave the task in the mailbox. The warp groups read it once its tiles are in."""
    await_room(held, turn)
    for i in gl.static_range(_FIELDS):
        field = gl.full([1], task[i], gl.int32, gl.BlockedLayout([1], [32], [1], [0]))
        box.index((turn & 1) * _FIELDS + i).store(field)
    mbarrier.arrive(held.full.index(turn & 1), pred=task.sample < 0)


@gluon.jit
def hold(held: Ring, turn: gl.tensor, source: gl.tensor, task: Task) -> None:
    """Load the task's own tile for each warp group, into a set that is free."""
    slot = slot_of(held, turn)
    mbarrier.expect(held.full.index(slot), 2 * source.block_type.nbytes)
    for half in gl.static_range(2):
        place = task.sample, task.head, task.start + half * ROWS, 0
        async_load(source, place, held.full.index(slot), held.tiles.index(2 * slot + half))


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
    await_room(stream, item)
    full = stream.full.index(slot)
    mbarrier.expect(full, source.block_type.nbytes + MORE_BYTES)
    async_load(source, [sample, head, start, 0], full, stream.tiles.index(slot))
    return full


# The warp groups' side.


@gluon.jit
def read_task(held: Ring, box: gl.tensor, turn: gl.tensor, HALF: gl.constexpr) -> Task:
    """The task, with the first token of this warp group's half."""
    await_arrival(held, turn)
    at = (turn & 1) * _FIELDS
    start = _read_field(box, at + 2) + HALF * ROWS
    return Task(
        _read_field(box, at),
        _read_field(box, at + 1),
        start,
        _read_field(box, at + 3),
        _read_field(box, at + 4),
        _read_field(box, at + 5),
        _read_field(box, at + 6),
    )


@gluon.jit
def _read_field(box: gl.tensor, index: gl.tensor) -> gl.tensor:
    return gl.max(box.index(index).load(gl.BlockedLayout([1], [32], [gl.num_warps()], [0])), 0)


@gluon.jit
def held_tile(held: Ring, turn: gl.tensor, half: gl.tensor) -> gl.shared_memory_descriptor:
    return _matrix(held, 2 * slot_of(held, turn) + half)


@gluon.jit
def await_arrival(ring: Ring, item: gl.tensor) -> None:
    mbarrier.wait(ring.full.index(slot_of(ring, item)), _lap(ring, item))


@gluon.jit
def receive(stream: Ring, item: gl.tensor) -> gl.shared_memory_descriptor:
    await_arrival(stream, item)
    return _matrix(stream, slot_of(stream, item))


@gluon.jit
def release(stream: Ring, item: gl.tensor) -> None:
    mbarrier.arrive(stream.free.index(slot_of(stream, item)))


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
        # Otherwise the compiler would drop the branch, and mask every tile.
        start = gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [start], gl.int32, False, 1)
        # Bits 1 and 2 of a column's number depend on the thread. The rest are known at compile
        # time, so adding them last saves registers.
        column = gl.arange(0, x.shape[1], gl.SliceLayout(0, x.type.layout))[None, :]
        into = ((start - first)[:, None] + (column & 6)) + (column & -7)
        x = gl.where(
            into.to(gl.uint32) < gl.maximum(stop - first, 0).to(gl.uint32)[:, None], x, hidden
        )
    return x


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
def publish(written: gl.shared_memory_descriptor) -> None:
    """Arrive at a barrier once products and copies can read all that this warp group has stored."""
    hopper.fence_async_shared()
    barrier()
    mbarrier.arrive(written)
