"""A run's weights and training state: loading them, and giving them to a checkpoint."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from orthotrain.measures import is_finite
from orthotrain.runs.checkpoints import OPTIMIZER, WEIGHTS, save_checkpoint
from orthotrain.runs.run import Run
from orthotrain.runs.start import Start
from orthotrain.system.generators import restoring_generators, seed_step
from orthotrain.system.sharding import assign, gathered, is_sharded, is_split_by_rows, local
from orthotrain.system.world import World
from orthotrain.training.callbacks import Callbacks
from orthotrain.training.frozen_base import Base, row_sums
from orthotrain.training.metrics import divergence_error
from orthotrain.training.step import TrainStep

TRAINING_WEIGHTS = "training/"  # in a checkpoint, if other weights are the ones to evaluate


def _without(base: Base | None, weights: dict[str, Tensor]) -> dict[str, Tensor]:
    left_out = set(base.weights if base else ())
    return {name: x for name, x in weights.items() if name not in left_out}


@dataclass(frozen=True)
class TrainingState:
    """All that a checkpoint holds. Every rank must call each method."""

    run: Run
    train_step: TrainStep
    callbacks: Callbacks
    world: World
    base: Base | None  # whose weights a checkpoint leaves out
    base_sums: list[Tensor]  # as they were at the start

    @contextmanager
    def evaluating(self, weights: Mapping[str, Tensor] | None = None) -> Iterator[None]:
        """Give the model `weights`, or those to validate and save, and then its own again.

        Those to validate are others if a callback or the optimizer keeps an average.
        """
        run, optimizer = self.run, self.train_step.optimizer
        own = self._training_weights() if weights or self._evaluates_others else {}
        kept = {name: local(x).detach().to("cpu", copy=True) for name, x in own.items()}
        with restoring_generators(run.ops.device), torch.no_grad():
            try:
                optimizer.set_mode("eval")
                self.callbacks.call("on_evaluate")
                for name, x in run.model.state_dict().items() if weights else ():
                    assign(x, (weights or {})[name])
                seed_step(run.config.seed, run.step, self.world.rank, run.ops.device)
                yield
            finally:
                optimizer.set_mode("train")
                for name, x in own.items():
                    local(x).copy_(kept[name])  # to the bit, which the optimizer's way isn't

    def whole_weights(self) -> dict[str, Tensor]:
        """Copies of all the weights to evaluate, on the CPU, for the first rank."""
        with self.evaluating():
            wholes = ((name, gathered(x)) for name, x in self.run.model.state_dict().items())
            return {name: x.cpu() for name, x in wholes if self.world.rank == 0}

    def save(self, kind: str, corpus: str) -> Path | None:
        """Write a checkpoint, and give the first rank its path. Replicas leave it to that rank."""
        run, is_split = self.run, any(map(is_sharded, self.run.model.parameters()))
        with self.evaluating():
            self._check_weights()
            weights = _without(self._saved_base, run.model.state_dict())
            parts = {WEIGHTS: self._own_part(weights, copy=self._evaluates_others)}
        if kind != "best":
            state = self.train_step.state() | self.callbacks.state()
            own = self._training_weights() if self._evaluates_others else {}
            own = _without(self._saved_base, own)
            state |= {TRAINING_WEIGHTS + name: x for name, x in own.items()}
            parts[OPTIMIZER] = self._own_part(state)
        if not (is_split or self.world.rank == 0):
            return None
        folder = save_checkpoint(run, kind, corpus, parts, self.world if is_split else World())
        return folder if self.world.rank == 0 else None

    def _check_weights(self) -> None:
        """Fail the run if any aren't finite, and note in its result whether its base is intact."""
        model = self.run.model
        finite = torch.stack([is_finite(local(p)) for p in model.parameters()])
        if self.world.largest(int(not finite.all())):
            raise divergence_error(self.run, f"The weights are not finite at step {self.run.step}")
        sums = map(torch.equal, self.base_sums, row_sums(model, self.base))
        has_changed = self.base and self.world.largest(int(not all(sums)))
        base, result = None if has_changed else self.base, self.run.result
        result.base, result.base_checksum = (base.name, base.checksum) if base else (None, None)

    @property
    def _saved_base(self) -> Base | None:
        return self.base if self.run.result.base else None

    def _own_part(self, tensors: dict[str, Tensor], *, copy: bool = False) -> dict[str, Tensor]:
        """This rank's rows of those that are sharded. The first rank also has all the others."""
        own = {}
        for name, x in tensors.items():
            part = gathered(x) if is_sharded(x) and not is_split_by_rows(x) else local(x).detach()
            if self.world.rank == 0 or is_split_by_rows(x):
                own[name] = part.to("cpu", copy=True) if copy else part
        return own

    def begin(self, start: Start) -> None:
        """Start the callbacks, and restore the rest for a model that has the start's weights."""
        self.train_step.optimizer.announce()
        self.callbacks.call("on_start")
        self.callbacks.state()  # fail now, not at the first save, if it can't be checkpointed
        if not (checkpoint := start.checkpoint):
            return
        is_trunk = checkpoint is not start.history.latest
        saved = checkpoint.optimizer_state()
        self.train_step.load_state(saved)
        if is_trunk and checkpoint.config.optimizer != self.run.config.optimizer:
            for rule in self.train_step.optimizer.rules:
                rule.apply_settings()
        self.callbacks.load_state(saved, may_differ=is_trunk)
        # A callback's `on_start` may have changed the weights, as it did when the run began.
        weights = checkpoint.lazy_weights().readers if self.callbacks.caller("on_start") else {}
        for name, x in self._training_weights().items():
            if read := saved.readers.get(TRAINING_WEIGHTS + name, weights.get(name)):
                assign(x, read())

    @property
    def _evaluates_others(self) -> bool:
        """Whether it validates and saves other weights than it trains, such as their average."""
        return self.train_step.optimizer.has_modes or bool(self.callbacks.caller("on_evaluate"))

    def _training_weights(self) -> dict[str, Tensor]:
        model = self.run.model
        saved = model.state_dict().keys()
        buffers = {name: x for name, x in model.named_buffers() if name in saved}
        return {**dict(model.named_parameters()), **buffers}
