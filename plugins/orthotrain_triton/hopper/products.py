"""What the Gluon products share: one warp loads operands, and two warp groups sum tiles.

A program lasts for the whole launch, and sums one tile of the product in each *turn*. Each warp
group takes half of the tile's rows, in *steps* along the depth. When a sum is complete, the group
*holds* it in 16 bits and starts the next at once. It then finishes the held tile in *parts*, one
between two steps, so that work overlaps the tensor cores' own. The tile held in the first turn
lies below the matrix, where stores do nothing.

Operands pass through a ring of slots. Each slot has two barriers: `full` tells the warp groups that
it is loaded, and `free` tells the loader that both are done with it.
"""

import functools
from typing import Any, NamedTuple

import triton.experimental.gluon.language as gl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from orthotrain_triton.hopper import TILE_COLUMNS, TILE_DEPTH, TILE_ROWS
from orthotrain_triton.hopper.releases import async_load, async_store, barrier
from orthotrain_triton.launching import cdiv, launch, multiprocessors
from orthotrain_triton.products import place

# Of one warp group's step.
ROWS, COLUMNS, DEPTH = map(gl.constexpr, (TILE_ROWS // 2, TILE_COLUMNS, TILE_DEPTH))
LAYOUT = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, COLUMNS.value, 16]))
# The parts are spread over at most this many steps. Those are unrolled, since with loops between
# the parts a product takes a tenth longer.
MAX_SPREAD = 12
PART_COLUMNS = gl.constexpr(64)
QUARTERS = gl.constexpr(4)  # the parts of a tile that goes to one output
SLOTS = gl.constexpr(4)  # as many as fit in shared memory, beside two outboxes


class Tiling(NamedTuple):
    """The numbers of a product's tiles, as `place` takes them."""

    rows: Any
    columns: Any
    band: Any


class Spot(NamedTuple):
    """Where a warp group's half of a tile is."""

    row: Any  # its first
    tile_column: Any  # counted in tiles


class Ring(NamedTuple):
    """Each slot's tile of the two operands, and its barriers."""

    xs: Any
    weights: Any
    full: Any
    free: Any


class Group(NamedTuple):
    """What one warp group knows.

    Never assign one to a name, since Triton would turn its constants into run-time values.
    """

    HALF: Any
    SPREAD: Any  # the steps over which the parts are spread
    steps: Any  # in a turn
    tiling: Any
    ring: Any
    end: Any  # the first row past the matrix


_layout = functools.cache(gl.NVMMASharedLayout)  # making one takes microseconds


def _in_tiles(x: Tensor, *shape: int) -> TensorDescriptor:
    """Where a tile passes the edge of `x`, it reads zeros and writes nothing."""
    return TensorDescriptor.from_tensor(x, list(shape), _layout(128, 8 * x.itemsize, len(shape)))


def in_parts(output: Tensor) -> TensorDescriptor:
    """A matrix as `store` takes it."""
    return _in_tiles(output, ROWS.value, PART_COLUMNS.value)


def operands(x: Tensor, weights: Tensor) -> tuple[TensorDescriptor, TensorDescriptor]:
    """For x times a matrix, or times the transpose of each matrix of a stack.

    With a stack, a tile has the same columns of each of those products.
    """
    stack, depth = len(weights), DEPTH.value * 2 // x.itemsize  # FP8 takes twice as much in a step
    tile = (stack, COLUMNS.value // stack, depth) if weights.ndim == 3 else (depth, COLUMNS.value)
    return _in_tiles(x, 2 * ROWS.value, depth), _in_tiles(weights, *tile)


def multiply(kernel: Any, x: Tensor, weights: Tensor, *others: Any, spread: int = 0) -> None:
    """Launch a kernel, whose first arguments are the two `operands` and SPREAD."""
    pair = operands(x, weights)
    tiles = cdiv(len(x), 2 * ROWS.value) * cdiv(weights.shape[1], pair[1].block_shape[1])
    grid = (min(tiles, multiprocessors(x.device)),)
    spread = spread or min(MAX_SPREAD, cdiv(x.shape[1], DEPTH.value))
    launch(kernel, grid, x, *pair, spread, *others, num_warps=4, maxnreg=168)


@gluon.jit
def start(
    pairs: gl.tuple,  # of operands, whose products are added up
    rows: gl.tensor,  # to compute
    SPREAD: gl.constexpr,
    WORK: gl.constexpr,
    given: gl.tuple,
    BAND: gl.constexpr,
) -> None:
    """Run the loader, and `WORK(group, *given)` in each warp group."""
    x, weight = pairs[0]
    columns = gl.cdiv(weight.shape[1], weight.block_type.shape[1])
    tiling = Tiling(gl.cdiv(rows, 2 * ROWS), columns, BAND)
    steps = gl.cdiv(x.shape[1], x.block_type.shape[1])
    for pair in gl.static_range(1, len(pairs)):
        steps += gl.cdiv(pairs[pair][0].shape[1], DEPTH)
    xs, weights = _buffers_for(x, SLOTS), _buffers_for(weight, SLOTS)
    ring, end = Ring(xs, weights, barriers(SLOTS, 1), barriers(SLOTS, 2)), x.shape[0]
    gl.warp_specialize(
        [
            (_run_group, (WORK, Group(0, SPREAD, steps, tiling, ring, end), given)),
            (_run_group, (WORK, Group(1, SPREAD, steps, tiling, ring, end), given)),
            (_load, (Group(0, SPREAD, steps, tiling, ring, end), pairs)),
        ],
        [4, 1],  # warps and registers, of all but the first
        [240, 24],  # the three are launched with 168 each, which leaves 240 for the first
    )


@gluon.jit
def _run_group(WORK: gl.constexpr, group: Group, given: gl.tuple) -> None:
    WORK(group, *given)
    tma.store_wait(0)


@gluon.constexpr_function
def _stacked(count: int, tile: gl.block_type) -> list[int]:
    return [count, *tile.shape]


@gluon.jit
def _buffers_for(tiles: gl.tensor, COUNT: gl.constexpr) -> gl.shared_memory_descriptor:
    return gl.allocate_shared_memory(tiles.dtype, _stacked(COUNT, tiles.block_type), tiles.layout)


@gluon.jit
def outbox_for(output: gl.tensor) -> gl.shared_memory_descriptor:
    """Two buffers, so that one part can be on its way out while the next is written."""
    return _buffers_for(output, 2)


@gluon.jit
def barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr) -> gl.shared_memory_descriptor:
    made = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for one in gl.static_range(COUNT):
        mbarrier.init(made.index(one), ARRIVALS)
    hopper.fence_async_shared()
    return made


@gluon.jit
def turns(group: Group) -> gl.tensor:
    return gl.cdiv(group.tiling.rows * group.tiling.columns - gl.program_id(0), gl.num_programs(0))


@gluon.jit
def spot_of(group: Group, turn: gl.tensor) -> Spot:
    tile = gl.program_id(0) + turn * gl.num_programs(0)
    tile_row, tile_column = place(tile, *group.tiling)
    return Spot((2 * tile_row + group.HALF) * ROWS, tile_column)


@gluon.jit
def below_the_matrix(group: Group) -> Spot:
    return Spot(group.end, gl.to_tensor(0))


@gluon.jit
def _slot(group: Group, turn: gl.tensor, step: gl.tensor) -> gl.tuple:
    """A step's slot, and its barriers' phase, which flips with each trip round the ring."""
    # Seeing that slots recur, Triton 3.9 would keep all their addresses in registers, and spill.
    item = turn * group.steps + step
    item = gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [item], gl.uint32, False, 1)
    return (item % SLOTS).to(gl.int32), (item // SLOTS & 1).to(gl.int32)


@gluon.jit
def _load(group: Group, pairs: gl.tuple) -> None:
    for turn in range(turns(group)):
        row, tile_column = spot_of(group, turn)
        column, step = tile_column * pairs[0][1].block_type.shape[1], 0
        for pair in gl.static_range(len(pairs)):
            x, weight = pairs[pair]
            for depth in range(0, x.shape[1], x.block_type.shape[1]):
                slot, phase = _slot(group, turn, step)
                mbarrier.wait(group.ring.free.index(slot), phase ^ 1)
                full = group.ring.full.index(slot)
                mbarrier.expect(full, x.block_type.nbytes + weight.block_type.nbytes)
                async_load(x, [row, depth], full, group.ring.xs.index(slot))
                at = (0, column, depth) if len(weight.shape) == 3 else (depth, column)
                async_load(weight, at, full, group.ring.weights.index(slot))
                step += 1


@gluon.jit
def _step(
    group: Group, sums: gl.tensor, turn: gl.tensor, step: gl.tensor, IS_FIRST: gl.constexpr
) -> gl.tensor:
    """Start this step and leave it running. Then wait for the one before, and free its slot."""
    slot, phase = _slot(group, turn, step)
    mbarrier.wait(group.ring.full.index(slot), phase)
    x = group.ring.xs.index(slot).slice(group.HALF * ROWS, ROWS)
    if len(group.ring.weights.shape) == 4:
        weight = group.ring.weights.index(slot).reshape([COLUMNS, x.shape[1]]).permute((1, 0))
    else:
        weight = group.ring.weights.index(slot)
    running = hopper.warpgroup_mma(x, weight, sums, use_acc=not IS_FIRST, is_async=True)
    sums = hopper.warpgroup_mma_wait(1, [running])
    if not IS_FIRST:
        mbarrier.arrive(group.ring.free.index(_slot(group, turn, step - 1)[0]))
    return sums


@gluon.constexpr_function
def _steps_before(part: int, parts: int, spread: int) -> int:
    return 0 if part < 0 else min(part, parts - 1) * spread // parts + 1


@gluon.jit
def advance(
    group: Group, sums: gl.tensor, turn: gl.tensor, PART: gl.constexpr, PARTS: gl.constexpr
) -> gl.tensor:
    """Take the steps that come before a part. The last still runs, so don't read the result."""
    FIRST: gl.constexpr = _steps_before(PART - 1, PARTS, group.SPREAD)
    for step in gl.static_range(FIRST, _steps_before(PART, PARTS, group.SPREAD)):
        sums = _step(group, sums, turn, step, step == 0)
    return sums


@gluon.jit
def complete(group: Group, sums: gl.tensor, turn: gl.tensor, PARTS: gl.constexpr) -> gl.tensor:
    """Take the steps after the last part, and give the tile's sums."""
    for step in range(_steps_before(PARTS, PARTS, group.SPREAD), group.steps):
        sums = _step(group, sums, turn, step, False)
    return after(group, sums, turn, group.steps - 1)


@gluon.jit
def take_run(group: Group, sums: gl.tensor, turn: gl.tensor, first: gl.tensor) -> gl.tensor:
    """The sums of the SPREAD steps from `first` on."""
    for step in gl.static_range(group.SPREAD):
        sums = _step(group, sums, turn, first + step, step == 0)
    return after(group, sums, turn, first + group.SPREAD - 1)


@gluon.jit
def after(group: Group, sums: gl.tensor, turn: gl.tensor, step: gl.tensor) -> gl.tensor:
    """Wait for the step that is running, and free its slot."""
    sums = hopper.warpgroup_mma_wait(0, [sums])
    mbarrier.arrive(group.ring.free.index(_slot(group, turn, step)[0]))
    return sums


@gluon.jit
def quarter(tile: gl.tensor, WHICH: gl.constexpr) -> gl.tensor:
    """PART_COLUMNS of a tile's columns. Each thread already has its share of them."""
    return halves(halves(tile)[WHICH // 2])[WHICH % 2]


@gluon.jit
def halves(x: gl.tensor) -> gl.tuple:
    return gl.split(x.reshape([x.shape[0], 2, x.shape[1] // 2]).permute([0, 2, 1]))


@gluon.jit
def store(
    output: gl.tensor,
    at: gl.tuple,
    values: gl.tensor,
    outbox: gl.tensor,
    PART: gl.constexpr,
    PARTS: gl.constexpr,
) -> None:
    """Start to store a part's values. Successive parts take turns at the outbox's buffers."""
    gl.static_assert(PARTS % 2 == 0)  # or two tiles' neighbouring parts would share a buffer
    tma.store_wait(1)
    barrier()  # only the thread that started the stores has waited for them
    outbox.index(PART % 2).store(values.to(outbox.dtype))
    hopper.fence_async_shared()
    async_store(output, at, outbox.index(PART % 2))


@gluon.jit
def store_quarter(
    output: gl.tensor, spot: Spot, values: gl.tensor, outbox: gl.tensor, PART: gl.constexpr
) -> None:
    store(output, corner(spot, PART), values, outbox, PART, QUARTERS)


@gluon.jit
def corner(spot: Spot, PART: gl.constexpr) -> gl.tuple:
    """The first row and column of a tile's quarter."""
    return spot.row, spot.tile_column * COLUMNS + PART * PART_COLUMNS


@gluon.jit
def _unchanged(x: gl.tensor) -> gl.tensor:
    return x


@gluon.jit
def store_tiles(
    group: Group, output: gl.tensor, columns: gl.tensor = None, FUNCTION: gl.constexpr = _unchanged
) -> None:
    """The work of a plain product. Past `columns`, if that is given, it stores -inf."""
    outbox = outbox_for(output)
    sums = gl.zeros([ROWS, COLUMNS], gl.float32, LAYOUT)
    held, spot = sums.to(outbox.dtype), below_the_matrix(group)
    for turn in range(turns(group)):
        for part in gl.static_range(QUARTERS):
            sums = advance(group, sums, turn, part, QUARTERS)
            store_quarter(output, spot, FUNCTION(quarter(held, part)), outbox, part)
        spot = spot_of(group, turn)
        sums = complete(group, sums, turn, QUARTERS)
        if columns is not None:
            sums = without_padding(sums, columns - spot.tile_column * COLUMNS)
        held = _in_pairs(sums, outbox)
    for part in gl.static_range(QUARTERS):
        store_quarter(output, spot, FUNCTION(quarter(held, part)), outbox, part)


@gluon.constexpr_function
def _rounding(dtype: gl.dtype) -> str:
    return f"cvt.rn.{'bf16' if dtype.is_bf16() else 'f16'}x2.f32 $0, $2, $1;"


@gluon.jit
def _in_pairs(x: gl.tensor, like: gl.tensor) -> gl.tensor:
    """x in 16 bits. If it is rounded one value at a time, ptxas waits for each product in turn."""
    CODE: gl.constexpr = _rounding(like.dtype)
    return gl.inline_asm_elementwise(CODE, "=r,r,r", [x], like.dtype, False, 2)


@gluon.jit
def without_padding(tile: gl.tensor, columns: gl.tensor) -> gl.tensor:
    if columns < COLUMNS:
        tile = gl.where(counted_from(columns, tile) < 0, tile, -float("inf"))
    return tile


@gluon.jit
def counted_from(origin: gl.tensor, tile: gl.tensor) -> gl.tensor:
    """The number of each of the tile's columns, less `origin`."""
    column = gl.arange(0, tile.shape[1], gl.SliceLayout(0, tile.type.layout))[None, :]
    # Bits 1 and 2 of a column's number depend on the thread. The rest are known at compile time,
    # so adding them last saves registers.
    return ((column & 6) - origin) + (column & ~6)
