"""One training step: a batch in, new weights out, and no wait for the device."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from functools import partial

import torch
from torch import Tensor, nn

from orthotrain.batch import Batch, Output
from orthotrain.config import Config
from orthotrain.distributed.world import World
from orthotrain.masks import DropoutKey
from orthotrain.ops import BUILT_IN_OPS
from orthotrain.ops.casting import WeightCopies
from orthotrain.optim import (
    LayerNorms,
    LossScaler,
    Optimizer,
    check_schedule,
    clip_divisor,
    freeze,
    gradient_norm,
    learning_rate,
)
from orthotrain.registry import Ops, Registry, default_registry
from orthotrain.training.backprop import Backprop, counted_targets, only_our_code_runs_in
from orthotrain.training.graphs import Graphed, wants_graphs
from orthotrain.training.randomness import restoring_generators, seed_step
from orthotrain.training.rehearsing import leaving_no_trace


class TrainStep:
    """Forward, backward and the update, captured as one CUDA graph where that is possible.

    Whatever changes between steps is copied into fixed tensors, which the graph can read.
    """

    def __init__(
        self,
        model: nn.Module,
        ops: Ops,
        config: Config,
        world: World | None = None,
        registry: Registry | None = None,
    ) -> None:
        trainer, device = config.trainer, ops.device
        self.config, self.device, self._rank = config, device, world.rank if world else 0
        strategy = trainer.strategy if world and world.joined else None
        check_schedule(config.optimizer, trainer.steps)
        freeze(model, config.optimizer)
        self._backprop = Backprop(
            model,
            ops.dtype,
            micro_batch_size=trainer.micro_batch_size,
            compile=trainer.compile is True,
            strategy=strategy,
        )
        # This must follow Backprop, which under FSDP replaces the parameters with shards.
        self._parameters = {name: p for name, p in model.named_parameters() if p.requires_grad}
        with restoring_generators(device):  # an optimizer may draw something as it is built
            seed_step(config.seed, 0, 0, device)
            self.optimizer = Optimizer(model, ops, config.optimizer, registry or default_registry())
        self.scaler = LossScaler(device, ops.dtype)
        recomputes = ops.names["recompute"] != BUILT_IN_OPS["recompute"].baseline
        # 16-bit copies of the weights save the forward pass its casts. FSDP and the compiler cast
        # for themselves, and a user who chose recompute wants the memory instead.
        keeps_copies = ops.dtype.itemsize == 2 and self.optimizer.writes_copies
        keeps_copies &= not (strategy == "fsdp" or trainer.compile is True or recomputes)
        self._copies = WeightCopies(
            dict(model.named_parameters()) if keeps_copies else {}, ops.dtype
        )
        self._copies_are_stale, self._uses_copies = True, False
        self._batch: Batch | None = None  # made like the first batch
        self.extra_tags: list[str] = []  # of auxiliary losses, metrics and the layers' norms
        self._layer_norms: dict[str, Tensor] = {}
        self._step = torch.zeros((), dtype=torch.int64, device=device)
        self._step_number = 0  # the same, for the host to read
        self._run: Callable[[], Tensor] = self._take_step
        obstacle = self.optimizer.obstacle
        if strategy:
            obstacle = f"trainer.strategy={strategy} is not captured"
        if trainer.profile:
            obstacle = "a replay would hide the ranges that trainer.profile records"
        if wants_graphs(trainer.cuda_graphs, ops, obstacle):
            required = trainer.cuda_graphs is True
            self._run = Graphed(self._take_step, device, required=required, recomputes=recomputes)

    def __call__(self, step: int, batch: Batch) -> Tensor:
        """Take `step`, counted from 1.

        Returns the mean loss, the gradient norm and a value for each of `extra_tags`, as one
        tensor that is still on the device.
        """
        self._prepare(step, batch)
        return self._run().clone()

    def rehearse(
        self, step: int, batch: Batch, loss_scale: float | None = None, *, update: bool = False
    ) -> Tensor:
        """The forward and backward of `step`, outside any graph or compiler, leaving no trace.

        With `update`, the optimizer's op calls are made too, on copies of what they overwrite.
        Returns the norm of the gradients, which under DDP are this rank's alone.
        """
        if isinstance(self._run, Graphed):
            self._run.make_room()
        backprop = self._backprop.plain()
        with leaving_no_trace(backprop.model, self.device):
            self._prepare(step, batch)
            self._differentiate(backprop, loss_scale or self.scaler.scale)
            norm, divisor, overflowed = self._measure_gradients(loss_scale or self.scaler.scale)
            if update:
                self.optimizer.step(divisor, overflowed, self._copies.by_name, rehearsal=True)
            return norm

    def expect_changed_weights(self) -> None:
        """Say that other code has had the model, so the next step must cast its weights anew."""
        self._copies_are_stale = True

    def _prepare(self, step: int, batch: Batch) -> None:
        config = self.config
        if self._copies_are_stale:
            self._copies.refresh()
            self._copies_are_stale = False
            # A user's module or hook might change a weight in mid-step, and leave its copy stale.
            self._uses_copies = only_our_code_runs_in(self._backprop.model)
        if self._batch is None:
            self._batch = batch.map(partial(torch.empty_like, device=self.device))
        self._batch.copy_(batch)
        self._step.fill_(step)
        self._step_number = step
        self.optimizer.set_rate(learning_rate(config.optimizer, step, config.trainer.steps))
        seed_step(config.seed, step, self._rank, self.device)

    def _take_step(self) -> Tensor:
        loss, losses, metrics = self._differentiate(self._backprop, self.scaler.scale)
        extras = {f"losses/{name}": x for name, x in losses.items()}
        extras |= {f"metrics/{name}": x for name, x in metrics.items()}
        if self._backprop.world.size > 1:
            # An optimizer that draws noise must draw the same on each rank, to keep them equal.
            seed_step(self.config.seed, self._step_number, 0, self.device)
        norm = self.apply_gradients()
        extras |= self._layer_norms
        self.extra_tags = list(extras)
        return torch.stack((loss, norm, *extras.values()))

    def _differentiate(self, backprop: Backprop, loss_scale: Tensor | float) -> Output:
        assert self._batch is not None
        count = counted_targets(self._batch.targets)
        key = DropoutKey(self.config.seed, self._step)
        with self._copies.in_use() if self._uses_copies else nullcontext():
            output = backprop(self._batch, key, loss_scale / count)
        return output._replace(value=output.value / count)

    @torch.no_grad()
    def apply_gradients(self) -> Tensor:
        """Unscale and clip the gradients, update the weights, and return the norm before clipping.

        Gradients that aren't finite leave the weights as they were. Either way they are freed.
        """
        norm, divisor, overflowed = self._measure_gradients(self.scaler.scale)
        layers = self.config.trainer.log_layers and LayerNorms(self._parameters, self.scaler.scale)
        self.optimizer.step(divisor, overflowed, self._copies.by_name)
        self._layer_norms = layers.after_update() if layers else {}
        self.scaler.update(overflowed)
        for parameter in self._parameters.values():
            parameter.grad = None
        return norm

    def _measure_gradients(self, loss_scale: Tensor | float) -> tuple[Tensor, Tensor, Tensor]:
        """The unscaled norm, the divisor that unscales and clips, and whether they overflowed."""
        norm = gradient_norm(self._parameters.values()) / loss_scale
        divisor = loss_scale * clip_divisor(norm, self.config.optimizer.clip_norm)
        return norm, divisor, ~norm.isfinite()

    @property
    def uses_graphs(self) -> bool:
        return isinstance(self._run, Graphed) and self._run.enabled

    def state(self) -> dict[str, Tensor]:
        """The tensors that a resume needs besides the weights, by name."""
        return self.optimizer.state() | self.scaler.state()

    def load_state(self, saved: Mapping[str, Tensor]) -> None:
        self.optimizer.load_state(saved)
        self.scaler.load_state(saved)
