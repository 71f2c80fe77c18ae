"""One training step: a batch in, new weights out, and no wait for the device."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from orthotrain.batch import Batch
from orthotrain.config import Config
from orthotrain.errors import UsageError
from orthotrain.masks import DropoutKey
from orthotrain.ops import BUILT_IN_OPS
from orthotrain.ops.weight_copies import WeightCopies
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
from orthotrain.optim.optimizer import BUILT_IN
from orthotrain.registry import Ops, Registry, default_registry
from orthotrain.system.generators import seed_step, seeded
from orthotrain.system.graphs import WARM_UP_CALLS, Graphed, python_state
from orthotrain.system.sharding import gathering_gradients, local
from orthotrain.system.world import World
from orthotrain.training.backprop import Backprop
from orthotrain.training.dry_runs import leaving_no_trace
from orthotrain.training.graphs import GraphedEvaluation, wants_graphs
from orthotrain.training.objective import Objective, divisor_of

Readings = dict[str, Tensor]  # scalars on the device, by tags such as train/loss
DDP_WARM_UP_CALLS = 12  # DDP times its first ten steps, and waits for the device to read that


class TrainStep:
    """Forward, backward and the update, captured as one CUDA graph where that is possible.

    Whatever changes between steps is copied into fixed tensors, which the graph can read.
    `on_gradients` is called between backward and the update, so the graph then ends before it.
    """

    def __init__(
        self,
        model: nn.Module,
        ops: Ops,
        config: Config,
        world: World | None = None,
        registry: Registry | None = None,
        objective: Objective | None = None,
        on_gradients: Callable[[], None] | None = None,
        sample: Batch | None = None,
    ) -> None:
        trainer, device = config.trainer, ops.device
        self.config, self.device, self._on_gradients = config, device, on_gradients
        strategy = trainer.strategy if world and world.joined else None
        check_schedule(config.optimizer, trainer.steps)
        freeze(model, config.optimizer)
        size, compiles = trainer.micro_batch_size, trainer.compile is True
        self.backprop = Backprop(model, ops.dtype, objective=objective, micro_batch_size=size)
        wrapped = partial(self.backprop.wrapped, compile=compiles, strategy=strategy, sample=sample)
        is_predictable = self.backprop.is_predictable()  # FSDP's own hooks would hide that
        if strategy != "ddp":
            self.backprop = wrapped()
        # This must follow FSDP, which replaces the parameters with shards.
        self._parameters = {name: p for name, p in model.named_parameters() if p.requires_grad}
        with seeded(config.seed, 0, 0, device):  # an optimizer may draw something as it is built
            registry = registry or default_registry()
            self.optimizer = Optimizer(model, ops, config.optimizer, registry, world)
        self.scaler = LossScaler(device, ops.dtype)

        # 16-bit copies of the weights save the forward pass its casts. FSDP and the compiler cast
        # for themselves, and a user who chose recompute wants the memory instead.
        recomputes = ops.names["recompute"] != BUILT_IN_OPS["recompute"].baseline
        keeps_copies = ops.dtype.itemsize == 2 and self.optimizer.writes_copies
        keeps_copies &= not (strategy == "fsdp" or compiles or recomputes)
        self._copies = WeightCopies(
            dict(model.named_parameters()) if keeps_copies else {}, ops.dtype
        )
        self._may_have_changed, self._uses_copies = True, False
        # Seeding the global generators would be a good part of a tiny model's step.
        self._parts_may_draw = self._may_draw = config.optimizer.name not in BUILT_IN or any(
            one.own_masks or not one.built_in for one in ops.implementations.values()
        )

        self._batch: Batch | None = None  # made like the batch that is given
        self._step = torch.zeros((), dtype=torch.int64, device=device)
        self._step_number = 0  # the same, for the host to read
        self._work: Callable[[], Any] = self._gradients if on_gradients else self._whole_step
        self._graph: Graphed[Any] | None = None
        self._evaluation: GraphedEvaluation | None = None
        obstacle = None if on_gradients else self.optimizer.obstacle
        if strategy and not is_predictable:
            obstacle = "the ranks must tell each other which parameters this model's pass has used"
        if trainer.profile:
            obstacle = "a replay would hide the ranges that trainer.profile records"
        if wants_graphs(trainer.cuda_graphs, ops, obstacle):
            required = trainer.cuda_graphs is True
            calls = DDP_WARM_UP_CALLS if strategy == "ddp" else WARM_UP_CALLS
            self._graph = Graphed(
                self._work, device, required=required, recomputes=recomputes, warm_up_calls=calls
            )
        self._on_its_stream: Callable[[], AbstractContextManager[None]] = nullcontext
        if strategy == "ddp":  # gradients are then added up on the stream that it was built on
            self._on_its_stream = self._graph.on_own_stream if self._graph else nullcontext
            with self._on_its_stream():
                self.backprop = wrapped()

    def __call__(self, step: int, batch: Batch) -> tuple[list[str], Tensor]:
        """Take `step`, counted from 1. Returns tags, and their values, still on the device."""
        self._prepare(step, batch)
        with self._seeded() if self._may_draw else nullcontext():
            if self._on_gradients:
                return self._step_with(self._on_gradients)
            tags, values = (self._graph or self._work)()
            return tags, values.clone()

    def _step_with(self, on_gradients: Callable[[], None]) -> tuple[list[str], Tensor]:
        readings, gradients = (self._graph or self._work)()
        for parameter, gradient in zip(self._parameters.values(), gradients, strict=True):
            parameter.grad = gradient  # a replay fills the tensors, but assigns nothing
        if self.scaler.enabled:
            torch._foreach_div_([local(x) for x in gradients if x is not None], self.scaler.scale)
        with gathering_gradients(self._parameters.values()):
            on_gradients()
        return self._update(readings, 1.0)

    def _whole_step(self) -> tuple[list[str], Tensor]:
        return self._update(
            self._differentiate(self.backprop, self.scaler.scale), self.scaler.scale
        )

    def _update(self, readings: Readings, loss_scale: Tensor | float) -> tuple[list[str], Tensor]:
        if self._may_draw and self.backprop.world.size > 1:
            # An optimizer that draws noise must draw the same on each rank, to keep them equal.
            seed_step(self.config.seed, self._step_number, 0, self.device)
        readings = readings | self.apply_gradients(loss_scale)
        return list(readings), torch.stack(list(readings.values()))

    def _gradients(self) -> tuple[Readings, list[Tensor | None]]:
        readings = self._differentiate(self.backprop, self.scaler.scale)
        return readings, [parameter.grad for parameter in self._parameters.values()]

    def _differentiate(self, backprop: Backprop, loss_scale: Tensor | float) -> Readings:
        assert self._batch is not None
        count = divisor_of(backprop.objective, self._batch)
        key = DropoutKey(self.config.seed, self._step)
        with self._copies.in_use() if self._uses_copies else nullcontext():
            loss, losses, metrics = backprop(self._batch, key, loss_scale / count)
        readings = {"train/loss": loss / count}
        readings |= {f"losses/{name}": x for name, x in losses.items()}
        return readings | {f"metrics/{name}": x for name, x in metrics.items()}

    @torch.no_grad()
    def apply_gradients(self, loss_scale: Tensor | float) -> Readings:
        """Divide the gradients by `loss_scale`, clip them, and update the weights.

        Gradients that aren't finite leave the weights as they were. Either way they are freed.
        """
        norm, divisor, overflowed = self._measure_gradients(loss_scale)
        layers = self.config.trainer.log_layers and LayerNorms(self._parameters, loss_scale)
        self.optimizer.step(divisor, overflowed, self._copies.by_name)
        self.scaler.update(overflowed)
        for parameter in self._parameters.values():
            parameter.grad = None
        readings = {"train/grad_norm": norm} | (layers.after_update() if layers else {})
        return readings | ({"train/loss_scale": self.scaler.scale} if self.scaler.enabled else {})

    def _measure_gradients(self, loss_scale: Tensor | float) -> tuple[Tensor, Tensor, Tensor]:
        """The unscaled norm, the divisor that unscales and clips, and whether they overflowed."""
        norm = gradient_norm(self._parameters.values()) / loss_scale
        divisor = loss_scale * clip_divisor(norm, self.config.optimizer.clip_norm)
        return norm, divisor, ~norm.isfinite()

    def _prepare(self, step: int, batch: Batch) -> None:
        """Put all that the step depends on where it reads it."""
        config, backprop, graph = self.config, self.backprop, self._graph
        if self._may_have_changed:
            self._take_model_back()
        if graph and graph.enabled and (self._may_have_changed or not graph.is_captured):
            graph.depends_on(python_state(backprop.model, backprop.objective))
        if self._may_have_changed:
            self._copies.refresh()
            self._may_have_changed = False
            # Other code might change a weight in mid-step, and leave its copy stale.
            self._uses_copies = backprop.is_predictable()
            self._may_draw = self._parts_may_draw or not self._uses_copies
        if self._batch is None or self._batch.layout != batch.layout:
            self._batch = batch.map(lambda x: x.new_empty(x.shape, device=self.device))
            if graph:
                graph.start_over()
        self._batch.copy_(batch)
        self._step.fill_(step)
        self._step_number, last = step, config.trainer.steps
        self.optimizer.set_rate(learning_rate(config.optimizer, min(step, last), last))

    def _take_model_back(self) -> None:
        """Undo what other code may have left: gradients of its own, and eval mode."""
        model = self.backprop.model
        for name, parameter in model.named_parameters():
            parameter.grad = None
            if parameter.requires_grad and self._parameters.get(name) is not parameter:
                raise UsageError(
                    f"{name} was unfrozen or replaced after the optimizer was built, so it would "
                    "never train.\nLet it train from the start, and zero its gradient in a "
                    "callback's on_gradients for as long as it should rest."
                )
        if not model.training:
            model.train()

    def _seeded(self) -> AbstractContextManager[None]:
        return seeded(self.config.seed, self._step_number, self.backprop.world.rank, self.device)

    def expect_changes(self) -> None:
        """Say that other code has had the model, and may have changed a weight or an attribute."""
        self._may_have_changed = True

    def rehearse(
        self, step: int, batch: Batch, loss_scale: float | None = None, *, update: bool = False
    ) -> Tensor:
        """The forward and backward of `step`, outside any graph or compiler, leaving no trace.

        With `update`, the optimizer's op calls are made too, on copies of what they overwrite.
        Returns the norm of the gradients, which under DDP are this rank's alone.
        """
        if self._graph:
            self._graph.make_room()
        with leaving_no_trace(self.backprop.model, self.device, self.backprop.objective):
            self._prepare(step, batch)
            seed_step(self.config.seed, step, self.backprop.world.rank, self.device)
            with self._on_its_stream():
                self._differentiate(self.backprop.plain(), loss_scale or self.scaler.scale)
            norm, divisor, overflowed = self._measure_gradients(loss_scale or self.scaler.scale)
            if update:
                self.optimizer.step(divisor, overflowed, self._copies.by_name, rehearsal=True)
            return norm

    def graphed_evaluation(self) -> GraphedEvaluation | None:
        """What a validation may call in place of `backprop.evaluate`, if that is safe and pays."""
        shape, samples = self.config.model, self.config.trainer.batch_size
        is_small = samples * shape.sequence_length * shape.width <= GraphedEvaluation.MOST_NUMBERS
        if not (is_small and self.uses_graphs and self.backprop.is_predictable()):
            return None
        self._evaluation = self._evaluation or GraphedEvaluation(self.backprop, self.device)
        self._evaluation.expect_changes()
        return self._evaluation

    @property
    def uses_graphs(self) -> bool:
        return self._graph is not None and self._graph.enabled

    def state(self) -> dict[str, Tensor]:
        """The tensors that a resume needs besides the weights, by name."""
        return self.optimizer.state_dict() | self.scaler.state()

    def load_state(self, saved: Mapping[str, Tensor]) -> None:
        self.optimizer.load_state(saved)
        self.scaler.load_state(saved)
