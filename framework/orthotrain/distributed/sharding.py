"""Shards a model with FSDP2, and reads and writes tensors that may be sharded."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from orthotrain.distributed.world import World


def shard(model: nn.Module) -> None:
    """Split the parameters over the ranks. A pass gathers them one block at a time."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh(next(model.parameters()).device.type, (World.current().size,))
    for module in *_blocks(model), model:
        fully_shard(module, mesh=mesh, reshard_after_forward=True)


def _blocks(module: nn.Module) -> Iterator[nn.Module]:
    """The outermost modules that are items of a ModuleList, such as a decoder's layers."""
    for child in module.children():
        is_container = isinstance(child, nn.ModuleList | nn.ModuleDict)
        if isinstance(module, nn.ModuleList) and not is_container:
            yield child
        else:
            yield from _blocks(child)


def is_sharded(x: Tensor) -> bool:
    return hasattr(x, "to_local")  # isinstance would need DTensor, which is slow to import


def local(x: Any) -> Tensor:
    """This rank's part of a tensor, sharing its memory."""
    part: Tensor = x.to_local() if is_sharded(x) else x
    return part


def whole(x: Any) -> Tensor:
    """A copy of the full tensor. If it is sharded, every rank must call this."""
    full: Tensor = x.full_tensor() if is_sharded(x) else x
    return full.detach().clone()


@torch.no_grad()
def assign(x: Any, full: Tensor) -> None:
    """Copy `full` into `x`, which may be sharded. Every rank must have the same `full`."""
    if is_sharded(x):
        from torch.distributed.tensor import distribute_tensor

        full = distribute_tensor(full, x.device_mesh, x.placements, src_data_rank=None)
    local(x).copy_(local(full))
