"""The loss and the gradients of one batch. The trainer and the gates both come through here."""

import copy
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import tree_map

from orthotrain.batch import Batch, Output, as_output, loss_of
from orthotrain.config import TrainerConfig
from orthotrain.errors import UsageError
from orthotrain.masks import DropoutKey
from orthotrain.model import keeps_contract
from orthotrain.ops.accumulation import accumulating
from orthotrain.ops.contract import widened
from orthotrain.system.fsdp import (
    SkippedParameters,
    WeightUses,
    average_scalar_gradients,
    shard,
    stop_sharing,
    weight_uses,
)
from orthotrain.system.unfilled import values_of
from orthotrain.system.world import World
from orthotrain.training.dry_runs import leaving_no_trace
from orthotrain.training.objective import (
    NextToken,
    Objective,
    divisor_of,
    for_objective,
    held_modules,
)


def autocast(device: torch.device, dtype: torch.dtype) -> AbstractContextManager[object]:
    """Casts for the plain PyTorch layers of a user's own model. Ops cast for themselves."""
    if dtype not in (torch.bfloat16, torch.float16):
        return torch.autocast(device.type, enabled=False)  # overrides a caller's autocast
    # Autocast's cache of cast weights doesn't work inside a CUDA graph.
    return torch.autocast(device.type, dtype, cache_enabled=False)


def micro_batch_sizes(trainer: TrainerConfig, processes: int) -> list[int]:
    """The samples in a process's micro-batches: the usual number, and then a shorter last one."""
    share = -(-trainer.batch_size // processes)
    size = min(share, trainer.micro_batch_size or share)
    return [size, share % size] if share % size else [size]


class _WithObjective(nn.Module):
    """Given a batch it returns the objective's loss, and given tokens whatever the model does.

    DDP, FSDP and the compiler wrap this, so an objective gets the plain model and may call it
    several times, or use its parts.
    """

    def __init__(self, model: nn.Module, objective: Objective) -> None:
        super().__init__()
        self.model, self.loss = model, objective.loss
        self._for_objective = [for_objective(model)]  # in a list, or it would be a second child

    def forward(self, given: Batch | Tensor, **keywords: Any) -> Any:
        if isinstance(given, Batch):
            return self.loss(self._for_objective[0], given, keywords["key"])
        return self.model(given, **keywords)


class Backprop:
    """Runs forward and backward over a batch's micro-batches, and adds to each `.grad`.

    With a `strategy`, each rank of the process group is given the whole batch and works on its
    share. "fsdp" replaces the model's parameters with shards, so read them afterwards. It
    learns from a pass over `sample` which blocks must stay whole for the whole of a pass.
    """

    def __init__(
        self,
        model: nn.Module,
        dtype: torch.dtype,
        *,
        objective: Objective | None = None,
        micro_batch_size: int | None = None,
        compile: bool = False,
        strategy: str | None = None,
        sample: Batch | None = None,
    ) -> None:
        self.model, self.objective = model, objective or NextToken()
        self.dtype, self.micro_batch_size = dtype, micro_batch_size
        self.world = World.current() if strategy else World()
        self._plain = _WithObjective(model, self.objective)
        self._deferring_sync: Callable[[], AbstractContextManager[object]] = nullcontext
        # Other code may leave a parameter out of a pass, as a router does with an expert.
        may_skip = bool(strategy) and not self.is_predictable()
        self._may_differ, self._is_sharded = may_skip, strategy == "fsdp"
        self._skipped: SkippedParameters | None = None
        if strategy == "fsdp":
            root = self.sharded_part()
            shard(root, self.weight_uses(root, sample), scalars=True)
            self._skipped = SkippedParameters(root) if may_skip else None
            if not may_skip:  # such a model never writes to a block's output
                warnings.filterwarnings("ignore", r"FSDP2-wrapped module \(FSDPBlock\) returned a")
        self.forward: Callable[..., Tensor | Output] = self._plain
        self._compiling: Callable[[], AbstractContextManager[object]] = nullcontext
        if compile:
            from torch._functorch import config

            # The compiler would otherwise trace backward as if it ran inside autocast.
            self._compiling = partial(config.patch, backward_pass_autocast="off")
            self.forward = torch.compile(self._plain, dynamic=False)
        if strategy == "ddp":
            replica = DistributedDataParallel(
                self.forward, gradient_as_bucket_view=True, find_unused_parameters=may_skip
            )
            # It would time some steps by waiting for the device, which a CUDA graph can't hold.
            replica._set_ddp_runtime_logging_sample_rate(2**31 - 1)
            self.forward, self._deferring_sync = replica, replica.no_sync
            if self.world.size > 2 and not may_skip and sample is not None:
                # DDP regroups the gradients after its first pass, which changes the order of each
                # sum. Were that pass a step, a resumed run would part from an unbroken one.
                with leaving_no_trace(model, sample.tokens.device):
                    self(sample.map(lambda x: torch.cat([x] * self.world.size)), DropoutKey(0), 1.0)

    def sharded_part(self) -> nn.Module:
        """What FSDP wraps. The parameters outside the blocks are whole only while it runs.

        That includes an objective's copy of the model, and any model that it has loaded.
        """
        if isinstance(self.objective, NextToken):
            return self.model
        for index, held in enumerate(held_modules(self.objective, self.model)):
            if type(held) is type(self.model) or any(map(values_of, held.parameters())):
                stop_sharing(held, self.model)
                self._plain.add_module(f"held_{index}", held)
        return self._plain

    def weight_uses(self, root: nn.Module, sample: Batch | None) -> WeightUses:
        if self.is_predictable():
            return weight_uses(root, self.dtype, None)
        if sample is None:
            return WeightUses()
        return weight_uses(root, self.dtype, partial(self._try, sample))

    @torch.no_grad()
    def _try(self, sample: Any) -> None:
        """A pass of training and one of validation, which leave no trace."""
        device = sample.tokens.device
        with leaving_no_trace(self.model, device, self.objective), autocast(device, self.dtype):
            for key in DropoutKey(0), None:
                self.model.train(key is not None)
                self._plain(sample, key=key)

    def is_predictable(self) -> bool:
        """Whether a pass is known to use every parameter, and to change none."""
        return isinstance(self.objective, NextToken) and keeps_contract(self.model)

    def wrapped(
        self, *, compile: bool, strategy: str | None, sample: Batch | None = None
    ) -> "Backprop":
        """The same work with the compiler, DDP or FSDP around it."""
        return Backprop(
            self.model,
            self.dtype,
            objective=self.objective,
            micro_batch_size=self.micro_batch_size,
            compile=compile,
            strategy=strategy,
            sample=sample,
        )

    def plain(self) -> "Backprop":
        """The same work on the model itself, with no compiler and no DDP around it."""
        plain = copy.copy(self)
        plain.forward, plain._deferring_sync = self._plain, nullcontext
        return plain

    def __call__(self, batch: Batch, key: DropoutKey, weight: Tensor | float) -> Output:
        """The summed loss, with the batch's mean of each auxiliary loss and metric.

        The gradients are those of `weight` times the summed loss, in which an auxiliary loss counts
        as often as the objective's count. Summing, and weighting by the whole batch's count, is
        what makes any split equal no split.
        """
        device, parts = batch.tokens.device, self.world.share(batch, self.micro_batch_size)
        if self.world.size > 1:
            weight = weight * self.world.size  # both strategies average over the ranks
        # The key's numbers are passed as tensors, so that a compiled model isn't recompiled.
        _, step, first_sample = key.tensor(device)
        outputs = []
        for part in parts:
            part_key = DropoutKey(key.seed, step, first_sample=first_sample + part.offset)
            with nullcontext() if part is parts[-1] else self._deferring_sync():
                with autocast(device, self.dtype), self._compiling():
                    returned = self.forward(part.batch, key=part_key)
                output = _share_of_means(as_output(returned), len(part.batch), len(batch))
                if part.is_filler:
                    output = tree_map(lambda x: x * 0, output)
                loss = output.value
                if output.losses:
                    loss = loss + sum(output.losses.values()) * divisor_of(self.objective, batch)
                if not loss.requires_grad:
                    raise UsageError("The loss has no gradient: it is detached from the weights.")
                loss = loss * weight
                with torch.autocast(device.type, enabled=False), accumulating(loss):
                    loss.backward()  # type: ignore[no-untyped-call, unused-ignore]
            outputs.append(tree_map(Tensor.detach, output))
        if self._is_sharded:
            average_scalar_gradients(self.model, self.world)
        if self._skipped:
            self._skipped.drop_unused_gradients(self.world)
        if len(outputs) > 1 or self._may_differ:
            self._refuse_changing_names(outputs)
        total: Output = tree_map(lambda first, *rest: self.world.sum(sum(rest, first)), *outputs)
        return total

    def _refuse_changing_names(self, outputs: list[Output]) -> None:
        """Each name is summed over the ranks by itself, so one that a rank lacks would hang."""
        names = {repr((list(one.losses), list(one.metrics))) for one in outputs}
        differ = self._may_differ and not self.world.agree(repr(sorted(names)).encode())
        if differ or len(names) > 1:
            raise UsageError(
                "The auxiliary losses and metrics must have the same names for every micro-batch "
                "and process.\nReturn each of them always, as zeros where it doesn't apply."
            )

    @torch.no_grad()
    def evaluate(self, batch: Batch) -> Tensor:
        """This rank's part of the summed loss, in float64. Put the model in eval mode first."""
        total = torch.zeros((), dtype=torch.float64, device=batch.tokens.device)
        for part in self.world.share(batch, self.micro_batch_size):
            with autocast(total.device, self.dtype):
                loss = loss_of(self._plain(part.batch, key=None))
            total += 0 if part.is_filler else loss
        return total


def _share_of_means(output: Output, samples: int, total: int) -> Output:
    """What `samples` of a batch of `total` add to its mean of each auxiliary loss and metric."""

    def share(name: str, x: Tensor) -> Tensor:
        if not isinstance(x, Tensor) or x.shape[:1] not in ((), (samples,)):
            got = f"the shape {tuple(x.shape)}" if isinstance(x, Tensor) else type(x).__name__
            raise UsageError(
                f"The output {name!r} must be a tensor, with one number or with a row for "
                f"each of the {samples} samples, but it is {got}."
            )
        x = widened(x)
        by_sample = x.reshape(samples, -1).mean(1) if x.ndim else x.expand(samples)
        return by_sample.sum() / total

    # Sorted, so that every rank adds them up in one order.
    losses, metrics = ({name: share(name, x[name]) for name in sorted(x)} for x in output[1:])
    return Output(loss_of(output), losses, metrics)
