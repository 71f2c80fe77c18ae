"""Tile sizes, and the device functions with which the kernels find, read and write tiles."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from orthotrain_triton.launching import Heads

PADDING = 128  # per-query buffers are padded to the largest tile, so reading them takes no mask
SIZES = ["heads", "queries", "keys", "lead", "window", "band", "spans", "site", "threshold"]
_PADDING = tl.constexpr(PADDING)


class Tile(NamedTuple):
    queries: int
    keys: int
    warps: int
    stages: int
    registers: int | None = None  # a cap that lets one more program share a multiprocessor
    tma: bool = False  # read through Hopper's bulk copy engine, where the strides allow


class Tiles(NamedTuple):
    forward: Tile
    dq: Tile
    dkdv: Tile


# By padded head size. Tuned on an H100.
_ROOMY = {
    64: Tiles(
        Tile(64, 64, 4, 2, 128), Tile(64, 64, 4, 3, 168, True), Tile(64, 64, 4, 3, 168, True)
    ),
    128: Tiles(
        Tile(128, 64, 8, 2, 128), Tile(128, 64, 8, 3, None, True), Tile(64, 64, 4, 2, None, True)
    ),
    256: Tiles(
        Tile(128, 64, 8, 2), Tile(128, 32, 8, 2, None, True), Tile(64, 64, 8, 2, None, True)
    ),
}
# These fit in 99 KiB, the least shared memory of any card from sm_80 on.
_TIGHT = {
    64: Tiles(Tile(128, 64, 4, 3), Tile(64, 64, 4, 3), Tile(32, 64, 4, 3)),
    128: Tiles(Tile(64, 64, 4, 2), Tile(64, 32, 4, 2), Tile(32, 64, 4, 2)),
    256: Tiles(Tile(64, 32, 4, 2), Tile(32, 32, 4, 1), Tile(32, 32, 8, 1)),
}
# True fp32 has no tensor-core instruction, and large tiles of scalar products only spill.
_FP32 = {
    64: Tiles(Tile(32, 32, 4, 1), Tile(32, 32, 4, 1), Tile(32, 32, 4, 1)),
    128: Tiles(Tile(16, 32, 8, 1), Tile(16, 32, 8, 1), Tile(16, 32, 8, 1)),
    256: Tiles(Tile(16, 32, 8, 1), Tile(16, 32, 8, 1), Tile(16, 32, 8, 1)),
}


def choose_tiles(
    block_dim: int, itemsize: int, shared_memory: int, capability: int | None
) -> Tiles:
    # A B200 has an H100's shared memory, but its products keep more of their operands there.
    roomy = shared_memory >= 227 * 1024 and (block_dim < 256 or capability == 90)
    table = _FP32 if itemsize == 4 else _ROOMY if roomy else _TIGHT
    return table[max(64, block_dim)]


def within_reach(x: Tensor) -> Tensor:
    """x, or a copy if its strides would overflow the 32-bit offsets that kernels use in a tile."""
    span = (min(PADDING, x.shape[2]) - 1) * x.stride(2) + (x.shape[3] - 1) * x.stride(3)
    return x if span < 2**31 else x.contiguous()


@triton.jit
def padded(length: tl.tensor) -> tl.tensor:
    return tl.cdiv(length, _PADDING) * _PADDING


@triton.jit
def tiles_of(
    x: Heads, sample: tl.tensor, head: tl.tensor, TOKENS: tl.constexpr, BLOCK_DIM: tl.constexpr
) -> tl.tuple:
    """One head's (TOKENS, BLOCK_DIM) tiles, for `read` and `write`. `x` may be a TMA descriptor."""
    if isinstance(x, tl.tensor_descriptor):
        tiles: tl.tuple = x, (sample.to(tl.int32), head.to(tl.int32))
    else:
        within = tl.arange(0, TOKENS)[:, None] * x.token + tl.arange(0, BLOCK_DIM)[None, :] * x.dim
        tiles = x.data + sample * x.batch + head * x.head, within, tl.cast(x.token, tl.int64)
    return tiles


@triton.jit
def read(tiles: tl.tuple, first: tl.tensor, length: tl.tensor, DIM: tl.constexpr) -> tl.tensor:
    """The tile from token `first`, with zeros past `length` and DIM."""
    if len(tiles) == 2:
        descriptor, place = tiles
        values = descriptor.load([place[0], place[1], first, 0])
        values = tl.reshape(values, values.shape[2], values.shape[3])
    else:
        at, inside = _locate(tiles, first, length, DIM)
        values = tl.load(at, inside, 0.0)
    return values


@triton.jit
def write(
    tiles: tl.tuple, values: tl.tensor, first: tl.tensor, length: tl.tensor, DIM: tl.constexpr
) -> None:
    at, inside = _locate(tiles, first, length, DIM)
    tl.store(at, values, inside)


@triton.jit
def _locate(tiles: tl.tuple, first: tl.tensor, length: tl.tensor, DIM: tl.constexpr) -> tl.tuple:
    start, within, stride = tiles
    token, channel = first + tl.arange(0, within.shape[0]), tl.arange(0, within.shape[1])
    return start + first * stride + within, (token[:, None] < length) & (channel[None, :] < DIM)
