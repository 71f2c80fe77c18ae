"""Takes a run's folder, starts its processes, and records how the run ended."""

import errno
import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import asdict
from datetime import datetime
from pathlib import Path

import torch

from orthotrain.config import Config, as_typed
from orthotrain.devices import choose_device
from orthotrain.errors import RunFailed, UsageError
from orthotrain.logs import append_log, explain, logging_to
from orthotrain.registry import Registry, default_registry
from orthotrain.signals import raising_on_sigterm
from orthotrain.training.folder import (
    LOG,
    RESULT,
    failure_status,
    holds_a_run,
    locked,
    read_config,
    read_json,
    refuse_other_folder,
    write_config,
    write_json,
)
from orthotrain.training.loop import Loop
from orthotrain.training.memory import explaining_out_of_memory
from orthotrain.training.preparing import prepare
from orthotrain.training.run import Listener, RunResult
from orthotrain.training.world import World, launched_rank, run_ranks, torchrun_group

log = logging.getLogger(__name__)

_NO_SPACE = errno.ENOSPC, errno.EDQUOT, errno.EFBIG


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
            folder = config.resume
        folder = folder or f"runs/train-{datetime.now():%Y%m%d-%H%M%S-%f}"
        self.config, self.folder = config, Path(folder).expanduser().absolute()
        self.listeners, self.registry = listeners, registry

    @classmethod
    def resuming(cls, folder: str | Path, *, listeners: Sequence[Listener] = ()) -> "Trainer":
        """A trainer with a run's own saved `config`, which may be changed before `fit`."""
        return cls(read_config(Path(folder).expanduser()), listeners=listeners)

    def fit(self) -> RunResult:
        """Train to the last step. On Ctrl-C or SIGTERM, save and raise a KeyboardInterrupt."""
        for section in self.config, *vars(self.config).values():
            if check := getattr(section, "__post_init__", None):
                check()  # a script may have changed a field since
        trainer = self.config.trainer
        if launched_rank() is None:
            with self._holding_folder():
                if trainer.processes > 1:
                    return run_ranks(self._train, trainer.processes, trainer.device)
                return self._train(choose_device(trainer.device), World())
        with torchrun_group(trainer.device) as device:
            world = World.current()
            with self._holding_folder() if world.rank == 0 else nullcontext():
                self.folder = world.from_first(self.folder)
                return self._train(device, world)

    def _train(self, device: torch.device, world: World | None = None) -> RunResult:
        world, registry = world or World.current(), self.registry or default_registry()
        with (
            logging_to(self.folder / LOG) if world.rank == 0 else _silenced(),
            torch.cuda.device(device) if device.type == "cuda" else nullcontext(),
            explaining_out_of_memory(),
        ):
            for problem in registry.problems:
                log.warning("%s", problem)
            return Loop(
                prepare(self.config, self.folder, device, world, registry), self.listeners
            )()

    @contextmanager
    def _holding_folder(self) -> Iterator[None]:
        folder, resume = self.folder, self.config.resume
        resuming = as_typed("resume", folder)
        refuse_other_folder(folder)
        if resume not in (None, "auto"):
            read_config(folder)  # a mistyped folder must not become a new run
        with raising_on_sigterm(), locked(folder):
            is_new = not holds_a_run(folder)
            if not (is_new or resume):
                raise UsageError(
                    f"{folder} already holds a run, and a new run never overwrites one.\n"
                    f"Go on with it by {resuming}, or choose another hydra.run.dir.\n"
                    "In a sweep, add resume=auto, or choose another hydra.sweep.dir."
                )
            before = read_json(folder / RESULT)
            try:
                if is_new:
                    write_config(folder, self.config)
                    write_json(folder / RESULT, asdict(RunResult()))
                yield
            except BaseException as error:
                # A resume that was refused leaves the record of the run as it was.
                if is_new or read_json(folder / RESULT) != before:
                    record_failure(folder, error)
                else:
                    append_log(folder / LOG, explain(error))
                if isinstance(error, OSError) and error.errno in _NO_SPACE:
                    raise RunFailed(
                        f"{folder} can't be written to: {error.strerror}.\nIts checkpoints are "
                        f"intact. Free some disk space, and go on with {resuming}"
                    ) from error
                raise


def record_failure(folder: Path, error: BaseException) -> None:
    """In the log and result.json, by the process that outlives the run's own."""
    append_log(folder / LOG, explain(error))
    ending = {"status": failure_status(error), "error": str(error) or repr(error)}
    with suppress(OSError):
        write_json(folder / RESULT, asdict(RunResult()) | read_json(folder / RESULT) | ending)


@contextmanager
def _silenced() -> Iterator[None]:
    """The other ranks would only repeat the first."""
    logger = logging.getLogger("orthotrain")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)
