"""A training run, from its config to its last step. `Trainer._train` reads top to bottom."""

import logging
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from datetime import datetime
from functools import partial
from pathlib import Path

import torch

from orthotrain.caches import caching_in
from orthotrain.config import Config
from orthotrain.data import Batches, load_corpus
from orthotrain.devices import choose_device, choose_dtype, device_name, precision_name
from orthotrain.distributed.heartbeat import Heartbeat
from orthotrain.distributed.world import World, launched_rank, run_ranks, torchrun_group
from orthotrain.gates.audit import Auditor
from orthotrain.gates.preflight import preflight
from orthotrain.hub import Files
from orthotrain.logs import logging_errors_only, logging_to
from orthotrain.model import build_model
from orthotrain.optim import names_in_use
from orthotrain.registry import Registry, bind, default_registry
from orthotrain.runs.claiming import claiming, record_failure
from orthotrain.runs.environment import git_state, package_versions
from orthotrain.runs.folder import LOG, read_config, refuse_second_folder
from orthotrain.runs.machines import refuse_different_checkpoints, refuse_different_runs
from orthotrain.runs.result import RunResult
from orthotrain.runs.resuming import History
from orthotrain.runs.run import Run
from orthotrain.runs.starting import choose_start
from orthotrain.training import memory, vetting
from orthotrain.training.backprop import micro_batch_sizes
from orthotrain.training.listeners import Listener
from orthotrain.training.loop import Loop
from orthotrain.training.notices import draws_own_masks, slower_choices, unused_settings
from orthotrain.training.precompiling import precompile
from orthotrain.training.profiling import named_range
from orthotrain.training.step import TrainStep
from orthotrain.training.tap import Tap
from orthotrain.training.unread_settings import UnreadSettings

log = logging.getLogger(__name__)


class Trainer:
    """Trains one run, in `folder` or else in a new folder under runs/.

    With `trainer.processes` above 1 the trainer is pickled, and its listeners are copies that
    live in the first of those processes.
    """

    def __init__(
        self,
        config: Config,
        folder: str | Path | None = None,
        *,
        listeners: Sequence[Listener] = (),
        registry: Registry | None = None,
    ) -> None:
        if config.resume not in (None, "auto"):
            if folder:
                refuse_second_folder(Path(str(config.resume)), Path(folder), "folder")
            folder = config.resume
        folder = folder or f"runs/train-{datetime.now():%Y%m%d-%H%M%S-%f}"
        self.config, self.folder = config, Path(folder).expanduser().absolute()
        self.listeners, self.registry = listeners, registry
        self.first_files: Files = {}  # written into a new run's folder, such as Hydra's .hydra/

    @classmethod
    def resuming(cls, folder: str | Path, *, listeners: Sequence[Listener] = ()) -> "Trainer":
        """A trainer with a run's own saved `config`, which may be changed before `fit`."""
        return cls(read_config(Path(folder).expanduser()), listeners=listeners)

    def fit(self) -> RunResult:
        """Train to the last step. On Ctrl-C or SIGTERM, save and raise a KeyboardInterrupt."""
        for section in self.config, *vars(self.config).values():
            if check := getattr(section, "__post_init__", None):
                check()  # a script may have changed a field since the config was made
        trainer, claim = self.config.trainer, claiming(self.folder, self.config, self.first_files)
        if launched_rank() is not None:
            return self._run_under_torchrun(claim)
        with claim:
            if trainer.processes > 1:
                return run_ranks(self._run_rank, trainer.processes, trainer.device)
            return self._run_rank(choose_device(trainer.device), World())

    def _run_under_torchrun(self, claim: AbstractContextManager[None]) -> RunResult:
        """Be one of the ranks that torchrun has started. The first one claims the folder."""
        trainer = self.config.trainer
        with torchrun_group(trainer.device, trainer.peer_timeout) as device:
            world = World.current()
            is_first = world.rank == 0
            with (
                Heartbeat(world, trainer.peer_timeout) as heartbeat,
                claim if is_first else nullcontext(),
                heartbeat.reporting(partial(record_failure, self.folder) if is_first else None),
            ):
                self.folder = world.from_first(self.folder)
                return self._run_rank(device, world)

    def _run_rank(self, device: torch.device, world: World | None = None) -> RunResult:
        """Set up this process's logging and device, and train."""
        world, registry = world or World.current(), self.registry or default_registry()
        with (
            logging_to(self.folder / LOG) if world.rank == 0 else logging_errors_only(),
            torch.cuda.device(device) if device.type == "cuda" else nullcontext(),
            memory.explaining_out_of_memory(),
            caching_in(self.config.data.cache_dir),
        ):
            for problem in registry.problems:
                log.warning("%s", problem)
            return self._train(device, world, registry)

    def _train(self, device: torch.device, world: World, registry: Registry) -> RunResult:
        config, folder = self.config, self.folder

        # The weights come from the seed, from this run's own checkpoint, or from `init_from`.
        # Saved weights bring their shape and their tokenizer with them.
        history = History.read(folder, config)
        refuse_different_checkpoints(history.latest, folder, world)
        start = choose_start(config, history.latest)

        # Choose an implementation of each op. The tap lets an audit see their calls.
        tap, profiles = Tap(), config.trainer.profile
        bind_ops = partial(
            bind,
            config.ops,
            model=start.model,
            device=device,
            dtype=choose_dtype(config.trainer.precision, device),
            plugins=config.plugins,
            registry=registry,
            wrap=lambda op, call: tap.wrap(op, named_range(op, call) if profiles else call),
            own_masks=config.trainer.own_masks,
        )
        ops = bind_ops(documents=config.data.document_masks)

        # Load the corpus. Its vocabulary completes the config.
        corpus = load_corpus(config.data, start.tokenizer, resuming=history.corpus)
        vocab_size = start.model.vocab_size or corpus.vocab_size
        model_config = replace(start.model, vocab_size=vocab_size)
        config = replace(config, model=model_config, init_from=start.init_from)
        if corpus.has_documents and not ops.documents:  # conversations bring document masks
            config = replace(config, data=replace(config.data, document_masks=True))
            ops = bind_ops(documents=True)

        for note in unused_settings(config, corpus, ops, world, registry):
            log.warning("%s", note)

        # Refuse what can't work or would be wrong, before the model is allocated.
        history.refuse_other_maths(config, corpus, registry)
        memory.refuse_oversized_state(config, device, world)
        batches = Batches(corpus, config.model, config.trainer.batch_size, config.seed)

        # Build the model, and try it and its implementations before they are trusted with a step.
        unread = UnreadSettings(config.model, self.config.model.named)
        with unread.watching():
            model = build_model(config.model, ops, seed=config.seed).train()
        start.load_weights(model)
        refuse_different_runs(config, corpus, ops, model if start.weights else None, world)
        samples = micro_batch_sizes(config.trainer, world.size)[0]
        precompile(model, ops, tap, batches, samples, config.optimizer)
        vetting.try_model(model, ops, config.model, unread)
        memory.refuse_oversized_batch(model, ops, config, world)
        if config.trainer.preflight and world.rank == 0:
            preflight(config, ops, registry=registry, folder=folder, processes=world.size)
        world.barrier()
        vetting.refuse_uncalled_ops(model, ops, tap, config, world, registry)

        # Build its step, and restore what was saved of the optimizer.
        train_step = TrainStep(model, ops, config, world, registry)
        train_step.optimizer.announce()
        if history.latest:
            train_step.load_state(history.latest.optimizer_state())

        # Record how the run trains. A resume with no step left keeps the earlier record.
        result = history.result_so_far(config)
        if result.steps < config.trainer.steps:
            result.ops = names_in_use(ops, config.optimizer, registry)
            result.processes = world.size
            result.device, result.precision = device_name(device), precision_name(ops.dtype)
            result.cuda_graphs = train_step.uses_graphs
            result.own_masks |= draws_own_masks(config, ops)
            result.exact_resume = not result.own_masks
            result.versions = package_versions(registry)
            result.git_commit, result.git_dirty = git_state()
            for note in slower_choices(config, ops, registry):
                log.info("%s", note)
            history.say_what_changed(result)
        world.barrier()  # every rank has now read the folder, so the first may change it
        if world.rank == 0:
            history.begin_attempt(config)

        # Train.
        run = Run(
            config=config,
            folder=folder,
            ops=ops,
            model=model,
            tokenizer=corpus.tokenizer,
            result=result,
            source_files=start.source_files(corpus.tokenizer),
        )
        auditor = Auditor(run, train_step, tap, world, registry)
        return Loop(run, batches, train_step, auditor, world, registry, self.listeners).train()
