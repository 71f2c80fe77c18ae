"""Puts a run's ops, corpus, model and optimizer together, checks them, and takes its steps.

Read this, step.py and loop.py for how a run trains.
"""

import copy
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path

import torch
from torch import Tensor, nn

from orthotrain.batch import Batch, MissingTensor, checked_batch
from orthotrain.config import Config, ModelConfig
from orthotrain.data import Batches, Corpus, load_corpus
from orthotrain.errors import UsageError
from orthotrain.masks import DropoutKey
from orthotrain.model import build_model, described, keeps_contract, placed
from orthotrain.optim import Optimizer, rehearse_update
from orthotrain.registry import Ops, Registry, bind, default_registry, named_choices
from orthotrain.runs.branches import with_trunk_settings
from orthotrain.runs.checkpoints import save_checkpoint
from orthotrain.runs.environment import refuse_different_checkpoints, refuse_different_runs
from orthotrain.runs.history import History
from orthotrain.runs.run import Run
from orthotrain.runs.start import Start, choose_start
from orthotrain.system.caches import caching_in
from orthotrain.system.devices import choose_dtype
from orthotrain.system.generators import restoring_generators, seed_step, seeded
from orthotrain.system.sharding import is_sharded
from orthotrain.system.world import World, own_place
from orthotrain.training import memory
from orthotrain.training.backprop import Backprop, micro_batch_sizes
from orthotrain.training.callbacks import Callback, Callbacks
from orthotrain.training.checks import Checks
from orthotrain.training.dry_runs import leaving_no_trace, precompile
from orthotrain.training.evaluation import Score, record_validation, score
from orthotrain.training.metrics import Metrics, UnreadSteps
from orthotrain.training.objective import Objective, held_modules, objective_class, set_up
from orthotrain.training.record import record_setup, saving_in
from orthotrain.training.speed import flops_per_token, named_range
from orthotrain.training.state import TrainingState, with_weights
from orthotrain.training.step import TrainStep
from orthotrain.training.unused_settings import ModelSettings, say_what_is_unused


class Session:
    """A run in memory, for a loop of your own. It writes nothing until `save`.

    `model` is a module to train in place of the one that `config.model` describes. With
    `trains=False` it stops once the model is built, and reads no corpus that it doesn't need.

    The last keywords are the trainer's: the folder to resume from, where the weights come from,
    this process's place among the ranks, and a check to make before the optimizer takes its memory.
    The gates give `ops`, in place of those that the config chooses.
    """

    _deferred_checks: Checks | None = None  # until `step` is given a batch that they can use
    _allocates = True  # a `RunPlan` stops short of the model

    def __init__(
        self,
        config: Config,
        *,
        model: nn.Module | None = None,
        callbacks: Sequence[Callback] = (),
        registry: Registry | None = None,
        trains: bool = True,
        folder: Path | None = None,
        start: Start | None = None,
        place: tuple[torch.device, World] | None = None,
        preflight: Callable[["Session"], object] | None = None,
        ops: Ops | None = None,
    ) -> None:
        config.check()
        asked, config = config, with_trunk_settings(config)
        self.registry = registry or default_registry()
        self.device, self.world = place or own_place(config.trainer)
        self._given, self._is_shared, self._given_ops = model, model is not None, ops
        with caching_in(config.data.cache_dir), restoring_generators(self.device):
            self._build(config, folder or config.resumed_folder, start, trains=trains)
            if trains and self._allocates:
                self._check(preflight)
                self._build_step(callbacks)
        if trains and not folder and asked.trainer.steps != self.config.trainer.steps:
            asked.trainer.steps = self.config.trainer.steps  # the caller's loop counts to it

    # Build.

    def _build(
        self, config: Config, folder: Path | None, start: Start | None, *, trains: bool
    ) -> None:
        named, given = config.model.named, self._given
        has_own_length = config.model.sequence_length != ModelConfig().sequence_length
        if given is not None:
            config = replace(config, model=described(given, config.model))
        # The weights come from the seed, from this run's own checkpoint, or from `init_from`.
        # Saved weights bring their shape and their tokenizer with them.
        self.history = History(Path()) if start and not folder else History.read(folder, config)
        refuse_different_checkpoints(self.history.latest, self.history.folder, self.world)
        self.start = start = start or choose_start(
            config, self.history, trains=trains, registry=self.registry
        )
        self.config = start.config
        self.ops = self._bind()  # before the corpus, which may take minutes to read

        # The corpus completes the config: it has a vocabulary, and may bring document masks.
        if trains or start.config.model.vocab_size is None:
            self.config = start.config_for(self.corpus)
            grew = self.config.model.sequence_length > start.config.model.sequence_length
            if grew or self.ops.documents != self.config.data.document_masks:
                self.ops = self._bind()
        if not self._allocates:
            return
        config, ops = self.config, self.ops
        if trains:  # refuse what can't work or would be wrong, before the model is allocated
            say_what_is_unused(config, self.corpus, self.ops, self.world, self.registry)
            self.history.refuse_other_maths(config, self.corpus, self.registry)
            if not (has_own_length or "sequence_length" in named or self.history.corpus(config)):
                length = config.model.sequence_length
                self.corpus.check_default_length(length, is_context=bool(start.weights))
            memory.refuse_oversized_state(config, self.device, self.world)
            so_far = self.history.result_so_far(config)
            self.batches = Batches(
                self.corpus,
                config.model,
                config.trainer.batch_size,
                config.data_seed,
                after=(so_far.branch_step, so_far.branch_sample),
            )

        self._settings = ModelSettings(config.model, named)
        with self._settings.watching():
            built = build_model(config.model, ops, seed=config.seed) if given is None else given
        built = placed(built, ops)
        built = built if built.training == trains else built.train(trains)
        # An objective may copy the model as its reference, so it always gets the first weights.
        kind, first = objective_class(config.objective, self.registry), start
        if self.history.latest and kind.setup is not Objective.setup:
            fresh = replace(config, resume=None, branch_from=None)
            first = choose_start(fresh, trains=False, registry=self.registry)
        self._model, self._transforms = with_weights(built, first, config, ops, self.registry)
        seed_step(config.seed, 0, "objective", self.device)  # it may draw weights of its own
        self.objective = set_up(kind(**config.objective.options), self._model, ops)
        if first is not start and start.weights:
            start.load(start.weights(), self._model)
        self.backprop = Backprop(
            self._model,
            self.ops.dtype,
            objective=self.objective,
            micro_batch_size=config.trainer.micro_batch_size,
        )

    def _bind(self) -> Ops:
        """An implementation of each op. A model that was given with ops of its own keeps them."""
        if self._given_ops:
            return self._given_ops
        config = self.config
        dtype = choose_dtype(config.trainer.precision, self.device)
        if isinstance(own := getattr(self._given, "ops", None), Ops):
            own.require(named_choices(config.ops, self.registry), self.device, dtype)
            return own
        return bind(
            config.ops,
            model=config.model,
            device=self.device,
            dtype=dtype,
            plugins=config.plugins,
            registry=self.registry,
            wrap=named_range if config.trainer.profile else None,
            own_masks=config.trainer.own_masks,
            documents=config.data.document_masks,
        )

    @cached_property
    def corpus(self) -> Corpus:
        return load_corpus(
            self.config.data,
            self.start.tokenizer,
            resuming=self.history.corpus(self.config),
            registry=self.registry,
        )

    # Check.

    def _check(self, preflight: Callable[["Session"], object] | None) -> None:
        """Try the model, the objective and the implementations before they get a step."""
        config, model, ops, world = self.config, self._model, self.ops, self.world
        refuse_different_runs(
            config, self.corpus, ops, model if self.start.weights else None, world
        )
        first, samples = self.batch(1), micro_batch_sizes(config.trainer, world.size)[0]
        batch = first[: max(samples, 2)].to(self.device)
        checks = Checks(config, model, self.objective, ops, self.registry, batch)
        precompile(ops, partial(self._rehearse, batch[:samples]))
        if not self.backprop.is_predictable():
            try:
                with self._settings.watching():
                    checks.refuse_broken_contract(is_split=samples < config.trainer.batch_size)
            except MissingTensor:
                if preflight:  # only a loop of the user's own can give batches that have it
                    raise
                self._deferred_checks = checks
                return
            checks.refuse_lookahead(self.copy_of_model)
        # A model that keeps the contract reads its settings, and one that was given already has.
        reads_settings = keeps_contract(model) or hasattr(self._given, "config")
        self._settings.say_unread("options." if reads_settings else "")
        memory.refuse_oversized_batch(self.backprop, batch, config, world)
        if preflight and config.trainer.preflight and world.rank == 0:
            preflight(self)
        world.barrier()
        checks.refuse_uncalled_ops(samples)

    def _rehearse(self, batch: Batch) -> None:
        """Every op call of a step and of a validation, on one micro-batch."""
        with leaving_no_trace(self._model, self.device, self.objective):
            self.backprop(batch, DropoutKey(0), 1.0)
            self._model.eval()
            self.backprop.evaluate(batch)
            rehearse_update(self._model, self.ops, self.config.optimizer, self.registry)

    def copy_of_model(self, ops: Ops, weights: dict[str, Tensor] | None = None) -> nn.Module | None:
        """The model again, on other ops. One that was given can't be built a second time."""
        if self._given is not None:
            return None
        saved = weights or self._model.state_dict()
        start = Start(self.config, weights=lambda: saved, transforms=self._transforms, is_new=False)
        model = build_model(self.config.model, ops)
        return with_weights(model, start, self.config, ops, self.registry)[0]

    @property
    def is_given(self) -> bool:
        """Whether the model came from the caller, and not from the config."""
        return self._given is not None

    def twin(self) -> "Session":
        """Another model and objective, in this process alone, for a check that changes them."""
        return Session(
            replace(self.config, resume=None),
            model=copy.deepcopy(self._model) if self.is_given else None,
            registry=self.registry,
            trains=False,
            start=Start(
                replace(self.config, resume=None, init_from=None), is_new=not self.is_given
            ),
            place=(self.device, World()),
        )

    # Step.

    def _build_step(self, callbacks: Sequence[Callback]) -> None:
        config, latest = self.config, self.history.latest
        self.run = Run(
            config=config,
            folder=self.history.folder,
            ops=self.ops,
            model=self._model,
            tokenizer=self.corpus.tokenizer,
            result=self.history.result_so_far(config),
            source_files=self.start.source_files(self.corpus),
        )
        self.run.result.transforms = self._transforms
        self.history.keep_held(self.run.result, held_modules(self.objective, self._model))
        self.run.result.parameters = sum(p.numel() for p in self._model.parameters())
        if not config.model._target_.startswith("<"):  # the settings describe the model
            self._flops_per_token = flops_per_token(self._model, config.model)
            self.run.result.flops = (
                self.run.result.flops or self._flops_per_token * self.run.result.tokens_seen
            )
        self._own_folders = {self.run.folder} if latest else set()
        self._unread, self._callbacks = UnreadSteps(self.run), Callbacks(self.run, callbacks)
        on_gradients = self._callbacks.caller("on_gradients")
        self.train_step = TrainStep(
            self._model, self.ops, config, self.world, self.registry, self.objective, on_gradients
        )
        self.backprop, self.run.optimizer = self.train_step.backprop, self.train_step.optimizer
        self.train_step.optimizer.announce()
        self._callbacks.call("on_start")
        self._callbacks.state()  # fail now, not at the first save, if it can't be checkpointed
        self.state = TrainingState(self.run, self.train_step, self._callbacks, self.world)
        if latest:
            self.state.load(latest)
        elif trunk := self.history.trunk:
            self.state.load(trunk, is_trunk=True)
        if self.history.best_needs_scoring(config):  # the run now validates on other tokens
            best = self.history.best
            losses = [x.loss for x in self._scores(best.weights()).values()] if best else []
            self.run.result.best_val_loss = self.corpus.mean_loss(losses) if best else None
        record_setup(self.run, self.history, self.train_step, self.world, self.registry)

    def batch(self, step: int) -> Batch:
        """What `step`, counted from 1, trains on unless it is given a batch."""
        return self.prepared(self.batches.train(step), step)

    def step(self, batch: Batch | None = None) -> Metrics:
        """Take the next step. It doesn't wait for a GPU until one of its metrics is read."""
        run, result = self.run, self.run.result
        step = run.step + 1
        batch = self.batch(step) if batch is None else self._accepted(batch)
        if self._is_shared or self._callbacks:
            self.train_step.expect_changes()
        run.logged.clear()
        result.steps = step  # for the callbacks to read
        try:
            tags, values = self.train_step(step, batch)
        except BaseException:
            result.steps = step - 1
            raise
        result.cuda_graphs = self.train_step.uses_graphs
        result.tokens_seen += batch.tokens.numel()
        if result.flops is not None:
            result.flops += self._flops_per_token * batch.tokens.numel()
        known = {
            "train/lr": self.train_step.optimizer.rate,
            "train/tokens_seen": result.tokens_seen,
        }
        metrics = self._unread.add(known, tags, values)
        self._callbacks.call("on_update")
        return metrics

    def _accepted(self, given: Batch) -> Batch:
        batch = self._checked(given)
        if self.world.size > 1 and not self.world.agree(batch.tokens.cpu().numpy().tobytes()):
            raise UsageError("Give every rank the same whole batch. Each takes its own share.")
        if checks := self._deferred_checks:
            self._deferred_checks, checks = None, replace(checks, batch=batch[:2].to(self.device))
            if not any(map(is_sharded, self._model.parameters())):
                checks.refuse_broken_contract(is_split=bool(self.config.trainer.micro_batch_size))
                checks.refuse_lookahead(self.copy_of_model)
        return batch

    def _checked(self, batch: Batch) -> Batch:
        vocabulary, are_ids = self.config.model.vocab_size, self.objective.is_likelihood
        return checked_batch(batch, vocabulary, targets_are_ids=are_ids)

    def wait(self) -> None:
        """Wait for the steps so far, and fail if one's loss or gradients weren't finite."""
        self._unread.read()

    @property
    def steps_taken(self) -> int:
        return self.run.step

    @property
    def model(self) -> nn.Module:
        """Yours to change between steps."""
        self._is_shared = True
        return self._model

    @property
    def optimizer(self) -> Optimizer:
        self._is_shared = True
        return self.train_step.optimizer

    # Validate and save.

    def validate(self) -> float:
        """The objective's loss on the held-out tokens. It is also put in `run.result`."""
        self.wait()
        return record_validation(self.run, self.corpus, self._scores())

    def _scores(self, weights: dict[str, Tensor] | None = None) -> dict[str, Score]:
        scores, sources = {}, self.corpus.val
        tokens = max(1, self.config.trainer.eval_tokens // len(sources))
        with self.state.evaluating(weights):
            for source in sources:
                batches = (self.prepared(x, None) for x in self.batches.validation(tokens, source))
                scores[source.name] = score(self.backprop, batches, self.device, self.run.tokenizer)
        return scores

    def prepared(self, batch: Batch, step: int | None) -> Batch:
        """A batch of the corpus as the objective wants it. `step` is None in validation."""
        if type(self.objective).prepare is Objective.prepare:
            return batch
        with seeded(self.config.seed, step or 0, "prepare", self.device):
            batch = self.objective.prepare(batch if step else batch.without_blanks(), step)
        return self._checked(batch)

    def save(self, folder: str | Path) -> Path:
        """Write the run as it stands to a folder, which opens and resumes like a trainer's."""
        folder = Path(folder).expanduser().absolute()
        with saving_in(folder, self.run, self.world, is_own=folder in self._own_folders):
            self._own_folders.add(folder)
            if self.checkpoint("step"):
                self.history.write_origin(self.run.folder)
        return self.run.folder

    def checkpoint(self, kind: str) -> Path | None:
        """Write a checkpoint of this kind in the run's folder. The first rank gets its path."""
        self.wait()
        files = self.state.files(to_resume=kind != "best")
        if self.world.rank == 0:
            return save_checkpoint(self.run, kind, self.corpus.fingerprint, files)
        return None
