"""Reads and writes tensors that may be sharded over the ranks, as fsdp.py leaves them."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from orthotrain.system.lazy_tensors import Blocks, copy_rows
from orthotrain.system.world import World


def is_sharded(x: Tensor) -> bool:
    return hasattr(x, "to_local")  # isinstance would need DTensor, which is slow to import


def counts_here(x: Tensor) -> bool:
    """Whether this rank has a part of `x` to add to a sum over shards. One rank adds a scalar."""
    return is_sharded(x) or World.current().rank == 0


def local(x: Any) -> Tensor:
    """This rank's part of a tensor, sharing its memory."""
    part: Tensor = x.to_local() if is_sharded(x) else x
    return part


def gathered(x: Any) -> Tensor:
    """A copy of the full tensor. If it is sharded, every rank must call this."""
    full: Tensor = x.full_tensor() if is_sharded(x) else x
    return full.detach().clone()


def rows_per_rank(rows: int, ranks: int) -> int:
    """Of a sharded tensor. The last ranks may have fewer, or none."""
    return -(-rows // ranks)


@torch.no_grad()
def assign(x: Any, full: Tensor | Blocks) -> None:
    """Copy `full` into `x`, which may be sharded. Every rank must have the same `full`."""
    first = 0
    if is_split_by_rows(x):
        first = x.device_mesh.get_local_rank() * rows_per_rank(len(x), x.device_mesh.size())
    copy_rows(local(x), [full] if isinstance(full, Tensor) else full, first)


def is_split_by_rows(x: Any) -> bool:
    """Whether it is sharded as a parameter is. A sum over shards, say, is not."""
    return is_sharded(x) and len(x.placements) == 1 and x.placements[0].is_shard(0)


def to_owners(parts: list[Tensor], like: Tensor, world: World) -> list[Tensor]:
    """Deal matrices out to the ranks in turn, and return this rank's, whole.

    `parts` are this rank's part of each. All are shaped as `like` is, and sharded if it is.
    """
    if not is_sharded(like):
        return parts[world.rank :: world.size]
    rows, columns = like.shape
    each, height = -(-len(parts) // world.size), rows_per_rank(rows, world.size)
    sent = parts[0].new_zeros(world.size, each, height, columns)
    for index, part in enumerate(parts):
        sent[index % world.size, index // world.size, : len(part)] = part
    dist.all_to_all_single(got := torch.empty_like(sent), sent)
    count = len(parts[world.rank :: world.size])
    return [got[:, index].reshape(-1, columns)[:rows] for index in range(count)]


def from_owners(
    own: list[Tensor], count: int, like: Tensor, dtype: torch.dtype, world: World
) -> list[Tensor]:
    """The reverse of `to_owners`, for `count` matrices, which travel in `dtype`."""
    (rows, columns), pieces = like.shape, world.size if is_sharded(like) else 1
    each, height = -(-count // world.size), rows_per_rank(rows, pieces)
    sent = local(like).new_zeros(each, pieces * height, columns, dtype=dtype)
    for index, matrix in enumerate(own):
        sent[index, :rows] = matrix
    got = sent.new_empty(world.size, each, height, columns)
    if is_sharded(like):
        dist.all_to_all_single(got, sent.unflatten(1, (pieces, -1)).transpose(0, 1).contiguous())
    else:
        dist.all_gather(list(got), sent)
    kept = len(local(like))
    return [got[index % world.size, index // world.size, :kept] for index in range(count)]


@contextmanager
def gathering_gradients(parameters: Iterable[Tensor]) -> Iterator[None]:
    """Meanwhile each rank has all of every gradient, so that a norm or an index means the same."""
    sharded: list[Any] = [p for p in parameters if p.grad is not None and is_sharded(p.grad)]
    for p in sharded:
        from torch.distributed.tensor import Replicate

        p.grad = p.grad.redistribute(placements=[Replicate()])
    yield
    for p in (p for p in sharded if p.grad is not None):
        p.grad = p.grad.redistribute(placements=p.placements)


def sharded_like(weight: Tensor, x: Tensor) -> Tensor:
    """`x`, which is sharded too if it has the shape of a sharded `weight`."""
    if not is_sharded(weight) or x.shape != weight.shape:
        return x
    shards = torch.empty_like(weight, dtype=x.dtype)
    assign(shards, x)
    return shards
