"""The gradients of one batch. The trainer and the gates both come through here."""

import copy
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from orthotrain.batch import IGNORED_TARGET, Batch
from orthotrain.config import TrainerConfig
from orthotrain.distributed.sharding import shard
from orthotrain.distributed.world import World
from orthotrain.masks import DropoutKey


def autocast(device: torch.device, dtype: torch.dtype) -> AbstractContextManager[object]:
    """Casts for the plain PyTorch layers of a user's own model. Ops cast for themselves."""
    if dtype not in (torch.bfloat16, torch.float16):
        return nullcontext()
    return torch.autocast(device.type, dtype, cache_enabled=False)  # a graph can't hold the cache


def counted_targets(targets: Tensor) -> Tensor:
    """What a summed loss is divided by: the targets that count, and at least 1."""
    return (targets != IGNORED_TARGET).sum().clamp(min=1)


def micro_batch_sizes(trainer: TrainerConfig, processes: int) -> list[int]:
    """The samples in a process's micro-batches: the usual number, and then a shorter last one."""
    share = -(-trainer.batch_size // processes)
    size = min(share, trainer.micro_batch_size or share)
    return [size, share % size] if share % size else [size]


class Backprop:
    """Runs forward and backward over a batch's micro-batches, and adds to each `.grad`.

    With a `strategy`, each rank of the process group is given the whole batch and works on its
    share. "fsdp" replaces the model's parameters with shards, so read them afterwards.
    """

    def __init__(
        self,
        model: nn.Module,
        dtype: torch.dtype,
        *,
        micro_batch_size: int | None = None,
        compile: bool = False,
        strategy: str | None = None,
    ) -> None:
        self.dtype, self.micro_batch_size = dtype, micro_batch_size
        self.world = World.current() if strategy else World()
        self._deferring_sync: Callable[[], AbstractContextManager[object]] = nullcontext
        if strategy == "fsdp":
            shard(model)
        self.model = model
        self.forward: Callable[..., Tensor] = model
        if compile:
            self.forward = torch.compile(model, dynamic=False)
        if strategy == "ddp":
            replica = DistributedDataParallel(self.forward, gradient_as_bucket_view=True)
            self.forward, self._deferring_sync = replica, replica.no_sync

    def plain(self) -> "Backprop":
        """The same work on the model itself, with no compiler and no DDP around it."""
        plain = copy.copy(self)
        plain.forward, plain._deferring_sync = self.model, nullcontext
        return plain

    def __call__(self, batch: Batch, key: DropoutKey, weight: Tensor | float) -> Tensor:
        """The summed loss. The gradients are those of `weight` times it.

        Summing, and weighting by the whole batch's count, is what makes any split equal no split.
        """
        share, offset = self.world.share(batch)
        if self.world.size > 1:
            weight = weight * self.world.size  # both strategies average over the ranks
        device, parts = share.tokens.device, share.split(self.micro_batch_size)
        # As tensors, so that a compiled model sees nothing change between calls.
        _, step, first_sample = key.tensor(device)
        losses = []
        for part in parts:
            part_key = DropoutKey(key.seed, step, first_sample=first_sample + offset)
            with nullcontext() if part is parts[-1] else self._deferring_sync():
                with autocast(device, self.dtype):
                    loss = self.forward(part.tokens, part.targets, key=part_key)
                (loss * weight).backward()
            losses.append(loss.detach())
            offset += len(part)
        return self.world.sum(sum(losses[1:], losses[0]))
