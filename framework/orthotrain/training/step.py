"""One training step: a batch in, new weights out, and no wait for the device."""

from collections.abc import Callable, Mapping
from functools import partial

import torch
from torch import Tensor, nn

from orthotrain.batch import Batch, Output
from orthotrain.config import Config
from orthotrain.distributed.sharding import assign
from orthotrain.distributed.world import World
from orthotrain.masks import DropoutKey
from orthotrain.ops import BUILT_IN_OPS
from orthotrain.optim import AdamW, LossScaler, clip_divisor, gradient_norm, learning_rate
from orthotrain.registry import Ops
from orthotrain.training.backprop import Backprop, counted_targets
from orthotrain.training.graphs import Graphed, wants_graphs
from orthotrain.training.randomness import seed_step
from orthotrain.training.rehearsing import leaving_no_trace


class TrainStep:
    """Whatever changes between steps is copied into fixed tensors, which a CUDA graph can read."""

    def __init__(
        self, model: nn.Module, ops: Ops, config: Config, world: World | None = None
    ) -> None:
        trainer, device = config.trainer, ops.device
        self.config, self.device, self._rank = config, device, world.rank if world else 0
        strategy = trainer.strategy if world and world.joined else None
        self._backprop = Backprop(
            model,
            ops.dtype,
            micro_batch_size=trainer.micro_batch_size,
            compile=trainer.compile is True,
            strategy=strategy,
        )
        # These are read only now, since under FSDP the Backprop has replaced them with shards.
        self._parameters = {name: p for name, p in model.named_parameters() if p.requires_grad}
        self.optimizer = AdamW(self._parameters, config.optimizer, device)
        self.scaler = LossScaler(device, ops.dtype)
        self._batch: Batch | None = None  # made like the first batch
        self.extra_tags: list[str] = []  # of the model's auxiliary losses and metrics
        self._step = torch.zeros((), dtype=torch.int64, device=device)
        self._run: Callable[[], Tensor] = self._take_step
        obstacle = strategy and f"trainer.strategy={strategy} is not captured"
        if trainer.profile:
            obstacle = "a replay would hide the ranges that trainer.profile records"
        if wants_graphs(trainer.cuda_graphs, ops, obstacle):
            recomputes = ops.names["recompute"] != BUILT_IN_OPS["recompute"].baseline
            required = trainer.cuda_graphs is True
            self._run = Graphed(self._take_step, device, required=required, recomputes=recomputes)

    def __call__(self, step: int, batch: Batch) -> Tensor:
        """Take `step`, counted from 1.

        Returns the mean loss, the gradient norm and a value for each of `extra_tags`, as one
        tensor that is still on the device.
        """
        self._prepare(step, batch)
        return self._run().clone()

    def rehearse(self, step: int, batch: Batch, loss_scale: float | None = None) -> Tensor:
        """The forward and backward of `step`, outside any graph or compiler, leaving no trace.

        Returns the norm of the gradients, which under DDP are this rank's alone.
        """
        if isinstance(self._run, Graphed):
            self._run.make_room()
        backprop = self._backprop.plain()
        with leaving_no_trace(backprop.model, self.device):
            self._prepare(step, batch)
            self._differentiate(backprop, loss_scale or self.scaler.scale)
            return gradient_norm(self._parameters.values())

    def _prepare(self, step: int, batch: Batch) -> None:
        config = self.config
        if self._batch is None:
            self._batch = batch.map(partial(torch.empty_like, device=self.device))
        self._batch.copy_(batch)
        self._step.fill_(step)
        self.optimizer.lr.fill_(learning_rate(config.optimizer, step, config.trainer.steps))
        seed_step(config.seed, step, self._rank, self.device)

    def _take_step(self) -> Tensor:
        loss, losses, metrics = self._differentiate(self._backprop, self.scaler.scale)
        extras = {f"losses/{name}": x for name, x in losses.items()}
        extras |= {f"metrics/{name}": x for name, x in metrics.items()}
        self.extra_tags = list(extras)
        return torch.stack((loss, self.apply_gradients(), *extras.values()))

    def _differentiate(self, backprop: Backprop, loss_scale: Tensor | float) -> Output:
        assert self._batch is not None
        count = counted_targets(self._batch.targets)
        key = DropoutKey(self.config.seed, self._step)
        output = backprop(self._batch, key, loss_scale / count)
        return output._replace(value=output.value / count)

    @torch.no_grad()
    def apply_gradients(self) -> Tensor:
        """Unscale and clip the gradients, update the weights, and return the norm before clipping.

        Gradients that aren't finite leave the weights as they were. Either way they are freed.
        """
        norm = gradient_norm(self._parameters.values()) / self.scaler.scale
        overflowed = ~norm.isfinite()
        divisor = self.scaler.scale * clip_divisor(norm, self.config.optimizer.clip_norm)
        self.optimizer.step(divisor=divisor, skip=overflowed)
        self.scaler.update(overflowed)
        for parameter in self._parameters.values():
            parameter.grad = None
        return norm

    @property
    def uses_graphs(self) -> bool:
        return isinstance(self._run, Graphed) and self._run.enabled

    def state(self) -> dict[str, Tensor]:
        """The live tensors that a resume needs besides the weights, by name."""
        return self.optimizer.state() | self.scaler.state()

    def load_state(self, saved: Mapping[str, Tensor]) -> None:
        for name, tensor in self.state().items():
            if name in saved:  # a run that wasn't in fp16 saved no loss scale
                assign(tensor, saved[name])
