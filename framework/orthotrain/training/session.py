"""How a run trains: build it, check it, and take steps. Read step.py and loop.py next."""

import gc
from collections.abc import Callable, Mapping, Sequence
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
from orthotrain.runs.record import Record
from orthotrain.runs.start import find_start
from orthotrain.system.caches import caching_in
from orthotrain.system.generators import restoring_generators, seeded
from orthotrain.system.unfilled import fill
from orthotrain.system.world import World, own_place
from orthotrain.training.backprop import autocast
from orthotrain.training.build import BuiltModel, RunPlan
from orthotrain.training.callbacks import Callback, Callbacks
from orthotrain.training.checks import Checks, check_plan, first_batch
from orthotrain.training.dry_runs import leaving_no_trace, noting_calls
from orthotrain.training.evaluation import Score, record_validation, score
from orthotrain.training.fp8 import refuse_small_fp8
from orthotrain.training.frozen_base import row_sums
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

    _state: TrainingState | None  # once the checks have had a batch that the objective can use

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
        self._launch = launch or Launch(*own_place(config.trainer), config.resumed_folder)
        self.world, self._state = self._launch.world, None
        with caching_in(config.data.cache_dir), restoring_generators(self._launch.device):
            plan = self._plan(config, model, registry or default_registry())
            self._build(plan, model, callbacks)
        try:
            self._begin(first_batch(self, self.batches))
        except MissingTensor:  # a loop of the user's own may bring it, to its first step
            if launch or self._state:
                raise
        if not launch and config.trainer.steps != self.config.trainer.steps:
            config.trainer.steps = self.config.trainer.steps  # the caller's loop counts to it

    # Build.

    def _plan(self, config: Config, model: nn.Module | None, registry: Registry) -> RunPlan:
        """Refuse whatever can be refused before a model is allocated."""
        config = with_trunk_settings(config)
        chosen, device = config.model, self._launch.device
        if model is not None:
            config = replace(config, model=described(model, chosen))
        start = find_start(config, self._launch.folder, self.world, registry)
        plan = RunPlan(config, registry=registry, start=start, device=device, model=model)
        check_plan(plan, chosen, self.world)
        self._settings = UnreadSettings(plan.config.model, chosen.named)
        return plan

    def _build(self, plan: RunPlan, given: nn.Module | None, callbacks: Sequence[Callback]) -> None:
        start, world = plan.start, self.world
        self.corpus, self.batches, self.history = plan.corpus, plan.batches, start.history
        with self._settings.watching():
            shards = world.joined and plan.config.trainer.strategy == "fsdp"
            super().__init__(start, plan.ops, plan.registry, given, training=True, to_shard=shards)
        self.objective.check_data(self.batches.train(1), self.corpus.tokenizer)
        model = self.backprop.model
        held = held_modules(self.objective, model)
        self.record = Record(start, self.corpus, self.ops, model, held, world, self.registry)
        self.run = run = self.record.run
        run.result.transforms = self.transforms
        self._unread, self._callbacks = UnreadSteps(run), Callbacks(run, callbacks, self.objective)
        # Other code that holds the model may change it between steps.
        self._model_is_lent = self.is_given or bool(self._callbacks)

    # Check.

    def _begin(self, first: Batch) -> None:
        """Try the model on the first batch, and only then shard it and give it an optimizer."""
        with caching_in(self.config.data.cache_dir), restoring_generators(self.device):
            self._build_step(self._check(first))

    def _check(self, first: Batch) -> Batch:
        """Returns the micro-batch that was tried."""
        checks, world = Checks(self, first, self.world), self.world
        refuse_small_fp8(self.config, world.size)
        if not self.to_shard:
            checks.precompile()
        if not self.backprop.is_predictable():
            with self._settings.watching():
                checks.refuse_broken_contract()
            checks.refuse_lookahead()
        if self.to_shard:  # this runs the model, so it had to wait for those checks
            self.narrow_stand_ins(checks.batch[: checks.samples])
            checks.precompile()
        self._settings.say_unread(self.run.model, is_given=self.is_given)
        checks.refuse_oversized_batch()
        if self._launch.preflight and self.config.trainer.preflight and world.rank == 0:
            self._launch.preflight(self)
        world.barrier()
        checks.refuse_uncalled_ops()
        if self.to_shard:
            gc.collect()  # the checks' copies of the model, before its shards need the room
        return checks.batch[: checks.samples]

    def _build_step(self, sample: Batch) -> None:
        run, world, hook = self.run, self.world, self._callbacks.caller("on_gradients")
        step = TrainStep(
            run.model, self.ops, run.config, world, self.registry, self.objective, hook, sample
        )
        self.backprop, run.optimizer = step.backprop, step.optimizer
        sums = row_sums(run.model, self.base)
        state = TrainingState(run, step, self._callbacks, world, self.base, sums)
        state.begin(self.record.start)
        self._state = state
        if self.history.best_needs_scoring(run.config):  # it now validates on other tokens
            best = self.history.best
            losses = [x.loss for x in self._scores(best.lazy_weights()).values()] if best else []
            run.result.best_val_loss = self.corpus.mean_loss(losses) if best else None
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
        self._fill_if_early()
        return self.run.model

    def _fill_if_early(self) -> None:
        """A model that waits for the first step to be sharded has only stand-ins for weights."""
        if self.to_shard and self._state is None:
            fill(self.backprop.sharded_part().parameters())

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
        self._fill_if_early()
        return record_validation(self.run, self.corpus, self._scores())

    def _scores(self, weights: Mapping[str, Tensor] | None = None) -> dict[str, Score]:
        scores, sources = {}, self.corpus.val
        tokens = max(1, self.config.trainer.eval_tokens // len(sources))
        alone = seeded(self.config.seed, self.run.step, self.world.rank, self.device)
        with self._state.evaluating(weights) if self._state else alone:
            evaluate = self.train_step.graphed_evaluation() if self._state else None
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
        return self.state.save(kind, self.corpus.fingerprint)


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
