"""One training step: a batch in, new weights out, and no wait for the device."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from orthotrain.config import Config
from orthotrain.distributed.world import World
from orthotrain.masks import DropoutKey
from orthotrain.optim import Optimizer, learning_rate
from orthotrain.registry import Ops
from orthotrain.training.backprop import Backprop, counted_targets
from orthotrain.training.graphs import Graphed, wants_graphs


class TrainStep:
    """Whatever changes between steps is copied into fixed tensors, which a CUDA graph can read."""

    def __init__(
        self, model: nn.Module, ops: Ops, config: Config, world: World | None = None
    ) -> None:
        trainer, device = config.trainer, ops.device
        self.config = config
        strategy = trainer.strategy if world and world.joined else None
        self._backprop = Backprop(
            model,
            ops.dtype,
            micro_batch_size=trainer.micro_batch_size,
            compile=trainer.compile is True,
            strategy=strategy,
        )
        self.optimizer = Optimizer(model, config.optimizer, device, ops.dtype)
        shape = 2, trainer.batch_size, config.model.sequence_length
        self._batch = torch.zeros(shape, dtype=torch.int64, device=device)  # tokens, then targets
        self._step = torch.zeros((), dtype=torch.int64, device=device)
        self._run: Callable[[], Tensor] = self._update
        obstacle = strategy and f"trainer.strategy={strategy} is not captured"
        if trainer.profile:
            obstacle = "a replay would hide the ranges that trainer.profile records"
        if wants_graphs(trainer.cuda_graphs, ops, obstacle):
            self._run = Graphed(self._update, device, required=trainer.cuda_graphs is True)

    @property
    def uses_graphs(self) -> bool:
        return isinstance(self._run, Graphed) and self._run.enabled

    def __call__(self, step: int, tokens: Tensor, targets: Tensor) -> Tensor:
        """Take `step`, counted from 1. Returns (mean loss, gradient norm), still on the device."""
        batch = torch.stack((tokens, targets))
        self._batch.copy_(batch.pin_memory() if self._batch.is_cuda else batch, non_blocking=True)
        self._step.fill_(step)
        self.optimizer.lr.fill_(
            learning_rate(self.config.optimizer, step, self.config.trainer.steps)
        )
        return self._run().clone()

    def _update(self) -> Tensor:
        tokens, targets = self._batch
        count = counted_targets(targets)
        key = DropoutKey(self.config.seed, self._step)
        loss = self._backprop(tokens, targets, key, self.optimizer.loss_scale / count)
        return torch.stack((loss / count, self.optimizer.step()))
