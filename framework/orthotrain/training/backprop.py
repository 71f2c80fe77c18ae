"""The gradients of one batch. The trainer and the gates both come through here."""

import copy
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import tree_map

from orthotrain.batch import IGNORED_TARGET, Batch, Output, as_output, summed_loss
from orthotrain.config import TrainerConfig
from orthotrain.distributed.sharding import shard
from orthotrain.distributed.world import World
from orthotrain.errors import UsageError
from orthotrain.masks import DropoutKey
from orthotrain.training.skipped_parameters import SkippedParameters


def autocast(device: torch.device, dtype: torch.dtype) -> AbstractContextManager[object]:
    """Casts for the plain PyTorch layers of a user's own model. Ops cast for themselves."""
    if dtype not in (torch.bfloat16, torch.float16):
        return torch.autocast(device.type, enabled=False)  # overrides a caller's autocast
    # Autocast's cache of cast weights doesn't work inside a CUDA graph.
    return torch.autocast(device.type, dtype, cache_enabled=False)


def counted_targets(targets: Tensor) -> Tensor:
    """What a summed loss is divided by: the targets that count, and at least 1."""
    return (targets != IGNORED_TARGET).sum().clamp(min=1)


def micro_batch_sizes(trainer: TrainerConfig, processes: int) -> list[int]:
    """The samples in a process's micro-batches: the usual number, and then a shorter last one."""
    share = -(-trainer.batch_size // processes)
    size = min(share, trainer.micro_batch_size or share)
    return [size, share % size] if share % size else [size]


def only_our_code_runs_in(model: nn.Module) -> bool:
    """Whether the model has no module and no hook of a user's."""
    hooks = "_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks"
    return not any(getattr(torch.nn.modules.module, f"_global{kind}") for kind in hooks) and all(
        (type(module) is nn.ModuleList or type(module).__module__.startswith("orthotrain."))
        and "forward" not in vars(module)
        and not any(getattr(module, kind) for kind in hooks)
        for module in model.modules()
    )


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
        # A user's model may leave a parameter out of a pass, as a router does with an expert.
        may_skip = bool(strategy) and not only_our_code_runs_in(model)
        self._skipped: SkippedParameters | None = None
        if strategy == "fsdp":
            shard(model)
            self._skipped = SkippedParameters(model) if may_skip else None
        self.model = model
        self.forward: Callable[..., Tensor | Output] = model
        if compile:
            self.forward = torch.compile(model, dynamic=False)
        if strategy == "ddp":
            replica = DistributedDataParallel(
                self.forward, gradient_as_bucket_view=True, find_unused_parameters=may_skip
            )
            self.forward, self._deferring_sync = replica, replica.no_sync

    def plain(self) -> "Backprop":
        """The same work on the model itself, with no compiler and no DDP around it."""
        plain = copy.copy(self)
        plain.forward, plain._deferring_sync = self.model, nullcontext
        return plain

    def __call__(self, batch: Batch, key: DropoutKey, weight: Tensor | float) -> Output:
        """The summed loss, with the batch's mean of each auxiliary loss and metric.

        The gradients are those of `weight` times the summed loss, in which an auxiliary loss counts
        once for each target. Summing, and weighting by the whole batch's count, is what makes any
        split equal no split.
        """
        share, offset = self.world.share(batch)
        if self.world.size > 1:
            weight = weight * self.world.size  # both strategies average over the ranks
        device, parts = share.tokens.device, share.split(self.micro_batch_size)
        # The key's numbers are passed as tensors, so that a compiled model isn't recompiled.
        _, step, first_sample = key.tensor(device)
        outputs = []
        for part in parts:
            part_key = DropoutKey(key.seed, step, first_sample=first_sample + offset)
            with nullcontext() if part is parts[-1] else self._deferring_sync():
                with autocast(device, self.dtype):
                    got = self.forward(part.tokens, part.targets, key=part_key, **part.keywords())
                output = self._share_of_means(as_output(got), len(part), offset, len(batch))
                objective = output.value
                if output.losses:
                    auxiliary = sum(output.losses.values()) * counted_targets(batch.targets)
                    objective = objective + auxiliary
                with torch.autocast(device.type, enabled=False):
                    (objective * weight).backward()
            outputs.append(tree_map(Tensor.detach, output))
            offset += len(part)
        if self._skipped:
            self._skipped.drop_unused_gradients(self.world)
        total: Output = tree_map(lambda first, *rest: self.world.sum(sum(rest, first)), *outputs)
        return total

    def _share_of_means(self, output: Output, samples: int, offset: int, total: int) -> Output:
        """One micro-batch's contribution to the batch's mean of each auxiliary loss and metric.

        The micro-batch has `samples` samples and starts at `offset`, in a batch of `total`.
        """

        def share(name: str, x: Tensor) -> Tensor:
            if not isinstance(x, Tensor) or x.shape[:1] not in ((), (samples,)):
                got = f"the shape {tuple(x.shape)}" if isinstance(x, Tensor) else type(x).__name__
                raise UsageError(
                    f"The model's {name!r} must be a tensor, with one number or with a row for "
                    f"each of the {samples} samples, but it is {got}."
                )
            if x.ndim == 0 and total % self.world.size:
                raise UsageError(
                    f"The model's {name!r} is one number, so it would count the blank samples "
                    f"that pad a batch of {total} for {self.world.size} processes.\nGive it a "
                    "row for each sample, or make trainer.batch_size a multiple of the processes."
                )
            x = x.to(torch.promote_types(x.dtype, torch.float32))
            by_sample = x.reshape(samples, -1).mean(1) if x.ndim else x.expand(samples)
            return by_sample[: max(total - offset, 0)].sum() / total

        # Sorted, so that every rank adds them up in one order.
        losses, metrics = ({name: share(name, x[name]) for name in sorted(x)} for x in output[1:])
        return Output(summed_loss(output), losses, metrics)
