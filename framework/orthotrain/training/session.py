"""How a run trains: build it, check it, and take steps. Read step.py and loop.py next."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor, nn

from orthotrain.batch import Batch, MissingTensor
from orthotrain.config import Config
from orthotrain.errors import UsageError
from orthotrain.masks import DropoutKey
from orthotrain.model import described
from orthotrain.optim import Optimizer, update_ops
from orthotrain.registry import Registry, default_registry
from orthotrain.runs.branches import with_trunk_settings
from orthotrain.runs.checkpoints import save_checkpoint
from orthotrain.runs.record import Record, refuse_different_runs
from orthotrain.runs.start import find_start
from orthotrain.system.caches import caching_in
from orthotrain.system.generators import restoring_generators
from orthotrain.system.world import World, own_place
from orthotrain.training.backprop import autocast
from orthotrain.training.build import BuiltModel, RunPlan
from orthotrain.training.callbacks import Callback, Callbacks
from orthotrain.training.checks import Checks, check_plan
from orthotrain.training.dry_runs import leaving_no_trace, noting_calls
from orthotrain.training.evaluation import Score, record_validation, score
from orthotrain.training.metrics import Metrics, UnreadSteps
from orthotrain.training.objective import held_modules
from orthotrain.training.state import TrainingState
from orthotrain.training.step import TrainStep
from orthotrain.training.unused_settings import UnreadSettings


@dataclass(frozen=True)
class Launch:
    """Where a session runs. A `Trainer` also gives it a folder, and the gates' preflight."""

    device: torch.device
    world: World
    folder: Path | None = None
    preflight: Callable[["Session"], object] | None = None


class Session(BuiltModel):
    """A run in memory, for a loop of your own. It writes nothing until `save`.

    `model` is a module to train in place of the one that `config.model` describes.
    """

    def __init__(
        self,
        config: Config,
        *,
        model: nn.Module | None = None,
        callbacks: Sequence[Callback] = (),
        registry: Registry | None = None,
        launch: Launch | None = None,
    ) -> None:
        config.check()
        asked, config, registry = (
            config,
            with_trunk_settings(config),
            registry or default_registry(),
        )
        self._launch = launch or Launch(*own_place(config.trainer), config.resumed_folder)
        device, self.world = self._launch.device, self._launch.world

        # Plan. Whatever can be refused without a model is refused before one is allocated.
        chosen = config.model
        if model is not None:
            config = replace(config, model=described(model, chosen))
        with caching_in(config.data.cache_dir), restoring_generators(device):
            start = find_start(config, self._launch.folder, self.world, registry)
            plan = RunPlan(config, registry=registry, start=start, device=device, model=model)
            check_plan(plan, chosen, self.world)
        self.start, self.corpus, self.batches = plan.start, plan.corpus, plan.batches
        if not launch and asked.trainer.steps != plan.config.trainer.steps:
            asked.trainer.steps = plan.config.trainer.steps  # the caller's loop counts to it

        # Build the model, its objective, and the record of the run.
        self._settings = UnreadSettings(plan.config.model, chosen.named)
        with self._settings.watching():
            super().__init__(plan.start, plan.ops, registry, model, training=True)
        self.objective.check_data(self.batches.train(1), self.corpus.tokenizer)
        model = self.backprop.model
        held = held_modules(self.objective, model)
        self.record = Record(self.start, self.corpus, self.ops, model, held, self.world, registry)
        self.run, self.history = self.record.run, self.start.history
        self.run.result.transforms = self.transforms
        with restoring_generators(device):
            self._unread, self._callbacks = UnreadSteps(self.run), Callbacks(self.run, callbacks)
        # Other code that holds the model may change it between steps.
        self._model_is_lent = self.is_given or bool(self._callbacks)
        loaded = model if self.start.weights else None
        refuse_different_runs(self.config, self.corpus, self.ops, loaded, self.world)

        self._state: TrainingState | None = None
        try:
            self._begin(self.batch(1))
        except MissingTensor:  # a loop of the user's own may bring it, to its first step
            if launch or self._state:
                raise

    def _begin(self, batch: Batch) -> None:
        """Check the model on the first batch, and only then shard it and build its optimizer."""
        config, world, callbacks = self.config, self.world, self._callbacks
        with caching_in(config.data.cache_dir), restoring_generators(self.device):
            checks = Checks(self, batch, world)
            checks.precompile()
            if not self.backprop.is_predictable():
                with self._settings.watching():
                    checks.refuse_broken_contract()
                checks.refuse_lookahead()
            self._settings.say_unread(self.run.model, is_given=self.is_given)
            checks.refuse_oversized_batch()
            if self._launch.preflight and config.trainer.preflight and world.rank == 0:
                self._launch.preflight(self)
            world.barrier()
            checks.refuse_uncalled_ops()

            on_gradients = callbacks.caller("on_gradients")
            step = TrainStep(
                self.run.model,
                self.ops,
                config,
                world,
                self.registry,
                self.objective,
                on_gradients,
                checks.batch[: checks.samples],
            )
            self.backprop, self.run.optimizer = step.backprop, step.optimizer
            self._state = TrainingState(self.run, step, callbacks, world)
            self._state.begin(self.start)
            if self.history.best_needs_scoring(config):  # the run now validates on other tokens
                best = self.history.best
                losses = [x.loss for x in self._scores(best.weights()).values()] if best else []
                self.run.result.best_val_loss = self.corpus.mean_loss(losses) if best else None
        self.record.note_setup(uses_graphs=step.uses_graphs)

    # Step.

    def batch(self, step: int) -> Batch:
        """What `step`, counted from 1, trains on unless it is given a batch."""
        return self.prepared(self.batches.train(step), step)

    def step(self, batch: Batch | None = None) -> Metrics:
        """Take the next step. It doesn't wait for a GPU until one of its metrics is read."""
        run, step = self.run, self.run.step + 1
        batch = self.batch(step) if batch is None else self._accepted(batch)
        if self._state is None:
            self._begin(batch)
        train_step = self.train_step
        if self._model_is_lent:
            train_step.expect_changes()
        run.logged.clear()
        run.result.steps = step  # for the callbacks to read
        try:
            tags, values = train_step(step, batch)
        except BaseException:
            run.result.steps = step - 1
            raise
        self.record.note_step(batch.tokens.numel(), uses_graphs=train_step.uses_graphs)
        known = {"train/lr": run.optimizer.rate, "train/tokens_seen": run.result.tokens_seen}
        metrics = self._unread.add(known, tags, values)
        self._callbacks.call("on_update")
        return metrics

    def _accepted(self, given: Batch) -> Batch:
        batch = self.checked(given)
        if self.world.size > 1 and not self.world.agree(batch.tokens.cpu().numpy().tobytes()):
            raise UsageError("Give every rank the same whole batch. Each takes its own share.")
        return batch

    @property
    def steps_taken(self) -> int:
        return self.run.step

    @property
    def model(self) -> nn.Module:
        """Yours to change between steps."""
        self._model_is_lent = True
        return self.run.model

    @property
    def optimizer(self) -> Optimizer:
        self._model_is_lent = True
        return self.train_step.optimizer

    @property
    def train_step(self) -> TrainStep:
        return self.state.train_step

    @property
    def state(self) -> TrainingState:
        if self._state is None:
            raise UsageError(
                "The objective needs a tensor that the corpus's batches lack, so the run is "
                "checked, and gets its optimizer, at the first step(batch).\nTake that step "
                "first, or add the tensor in the objective's prepare(batch, step)."
            )
        return self._state

    # Validate and save.

    def wait(self) -> None:
        """Wait for the steps so far, and fail if one's loss or gradients weren't finite."""
        self._unread.read()

    def validate(self) -> float:
        """The objective's loss on the held-out tokens. It is also put in `run.result`."""
        self.wait()
        return record_validation(self.run, self.corpus, self._scores())

    def _scores(self, weights: dict[str, Tensor] | None = None) -> dict[str, Score]:
        scores, sources = {}, self.corpus.val
        tokens = max(1, self.config.trainer.eval_tokens // len(sources))
        with self.state.evaluating(weights):
            evaluate = self.train_step.graphed_evaluation()
            for source in sources:
                batches = (self.prepared(x, None) for x in self.batches.validation(tokens, source))
                scores[source.name] = score(
                    self.backprop, batches, self.device, self.run.tokenizer, evaluate
                )
        return scores

    def save(self, folder: str | Path) -> Path:
        """Write the run as it stands to a folder, which opens and resumes like a trainer's."""
        with self.record.saving_in(Path(folder).expanduser().absolute()):
            self.checkpoint("step")
        return self.run.folder

    def checkpoint(self, kind: str) -> Path | None:
        """Write a checkpoint of this kind in the run's folder. The first rank gets its path."""
        self.wait()
        files = self.state.files(to_resume=kind != "best")
        if self.world.rank == 0:
            return save_checkpoint(self.run, kind, self.corpus.fingerprint, files)
        return None


def ops_called(session: Session) -> dict[str, list[str]]:
    """Each op that a step calls, with the parts that those calls reach, fused or not."""
    ops, registry, backprop = session.ops, session.registry, session.backprop.plain()
    sample = session.batch(1)[:1].to(ops.device)
    with (
        leaving_no_trace(backprop.model, ops.device, backprop.objective),
        noting_calls(ops, registry) as called,
        autocast(ops.device, ops.dtype),
        torch.no_grad(),
    ):
        backprop.forward(sample, key=DropoutKey(0))
    called |= {op: set() for op in update_ops(session.config.optimizer, registry)}
    return {op: list(registry.op(op).parts_in_use(used)) for op, used in called.items()}
