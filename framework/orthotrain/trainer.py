"""A run in a folder: its lock, its processes and its log, around a `Session` and a `Loop`."""

import logging
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from orthotrain.config import Config
from orthotrain.files import Files
from orthotrain.gates.audit import Auditor
from orthotrain.gates.preflight import preflight
from orthotrain.model.transforms import transformed
from orthotrain.registry import Registry, default_registry
from orthotrain.runs.branches import refuse_trunks_folder, with_trunk_settings
from orthotrain.runs.checkpoints import Checkpoint, newest_checkpoint
from orthotrain.runs.folder import LOG, claiming, read_config, record_failure, refuse_second_folder
from orthotrain.runs.run import RunResult
from orthotrain.system.caches import caching_in
from orthotrain.system.devices import choose_device
from orthotrain.system.fsdp import explaining_shards
from orthotrain.system.heartbeat import Heartbeat
from orthotrain.system.logs import logging_errors_only, logging_to
from orthotrain.system.world import World, launched_rank, run_ranks, torchrun_group
from orthotrain.training import memory
from orthotrain.training.build import bind_ops
from orthotrain.training.callbacks import Callback
from orthotrain.training.listeners import Listener
from orthotrain.training.loop import Loop
from orthotrain.training.session import Launch, Session

log = logging.getLogger(__name__)


class Trainer:
    """Trains one run, in `folder` or else in a new folder under runs/.

    `model` is a module to train in place of the one that `config.model` describes. With
    `trainer.processes` above 1 the trainer is pickled, so its listeners and callbacks are copies.
    """

    def __init__(
        self,
        config: Config,
        folder: str | Path | None = None,
        *,
        model: nn.Module | None = None,
        callbacks: Sequence[Callback] = (),
        listeners: Sequence[Listener] = (),
        registry: Registry | None = None,
    ) -> None:
        if config.resumed_folder and folder:
            refuse_second_folder(config.resumed_folder, Path(folder), "folder")
        folder = config.resumed_folder or folder or f"runs/train-{datetime.now():%Y%m%d-%H%M%S-%f}"
        self.config, self.folder = config, Path(folder).expanduser().absolute()
        self.model, self.callbacks = model, callbacks
        self.listeners, self.registry = listeners, registry
        self.first_files: Files = {}  # written into a new run's folder, such as Hydra's .hydra/

    @classmethod
    def resuming(cls, folder: str | Path, **keywords: Any) -> "Trainer":
        """A trainer with a run's own saved `config`, which may be changed before `fit`."""
        return cls(read_config(Path(folder).expanduser()), **keywords)

    def fit(self) -> RunResult:
        """Train to the last step. On Ctrl-C or SIGTERM, save and raise a KeyboardInterrupt."""
        self.config.check()
        self.config = with_trunk_settings(self.config)
        refuse_trunks_folder(self.config, self.folder)
        trainer, claim = self.config.trainer, claiming(self.folder, self.config, self.first_files)
        if launched_rank() is not None:
            return self._run_under_torchrun(claim)
        with claim:
            if trainer.processes == 1:
                return self._run_rank(choose_device(trainer.device), World())
            timeout = trainer.collective_timeout
            result = run_ranks(self._run_rank, trainer.processes, trainer.device, timeout)
            if self.model is not None and (last := newest_checkpoint(self.folder)):
                self._update_given(self.model, last)
            return result

    def _update_given(self, model: nn.Module, last: Checkpoint) -> None:
        """The ranks trained copies of the model, so give it their weights, and any adapter."""
        if plugins := last.result.transforms:
            registry, config = self.registry or default_registry(), last.config
            ops = bind_ops(config, choose_device(config.trainer.device), registry, model)
            transformed(model, plugins, config, ops, registry)
        model.load_state_dict(last.weights())

    def _run_under_torchrun(self, claim: AbstractContextManager[None]) -> RunResult:
        """Be one of the ranks that torchrun has started. The first one claims the folder."""
        trainer = self.config.trainer
        with torchrun_group(trainer) as device:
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
            explaining_shards(),
            caching_in(self.config.data.cache_dir),
        ):
            for problem in registry.problems:
                log.warning("%s", problem)
            session = Session(
                self.config,
                model=self.model,
                callbacks=self.callbacks,
                registry=registry,
                launch=Launch(device, world, self.folder, preflight),
            )
            return Loop(session, Auditor(session), self.listeners).train()
