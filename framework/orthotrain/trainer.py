"""Takes a run's folder, starts its processes, and records how the run ended."""

import errno
import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import asdict, replace
from datetime import datetime
from pathlib import Path

import torch

from orthotrain.config import PRECISIONS, Config, as_typed
from orthotrain.data import Batches, load_corpus
from orthotrain.devices import choose_device, choose_dtype
from orthotrain.distributed.sharding import assign
from orthotrain.distributed.world import World, launched_rank, run_ranks, torchrun_group
from orthotrain.errors import RunFailed, UsageError
from orthotrain.gates import preflight
from orthotrain.logs import append_log, explain, logging_to
from orthotrain.model import build_model
from orthotrain.registry import Registry, bind, default_registry
from orthotrain.runs.checkpoints import Checkpoint, Damaged, newest_checkpoint, set_aside_after
from orthotrain.runs.folder import (
    LOG,
    RESULT,
    holds_a_run,
    locked,
    read_config,
    read_json,
    refuse_other_folder,
    write_config,
    write_json,
)
from orthotrain.runs.result import RunResult, failure_status
from orthotrain.runs.resuming import announce_resume, check_restart, check_resume
from orthotrain.runs.run import Run
from orthotrain.runs.starting import choose_start
from orthotrain.signals import raising_on_sigterm
from orthotrain.training import memory
from orthotrain.training.listeners import Listener
from orthotrain.training.loop import Loop, Prepared
from orthotrain.training.memory import explaining_out_of_memory
from orthotrain.training.profiling import named_range
from orthotrain.training.step import TrainStep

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


def prepare(
    config: Config, folder: Path, device: torch.device, world: World, registry: Registry
) -> Prepared:
    resumed = newest_checkpoint(folder) if config.resume else None
    best = _best_so_far(folder) if config.resume else None
    start, dtype = choose_start(config, resumed), choose_dtype(config.trainer.precision, device)
    ops = bind(
        config.ops,
        model=start.model,
        device=device,
        dtype=dtype,
        plugins=config.plugins,
        registry=registry,
        wrap=named_range if config.trainer.profile else None,
    )
    corpus = load_corpus(config.data, start.tokenizer)
    vocab_size = start.model.vocab_size or corpus.vocab_size
    config = replace(config, model=replace(start.model, vocab_size=vocab_size))
    if earlier := resumed or best:
        check_resume(config, corpus, earlier)
    if resumed:
        config = replace(config, init_from=resumed.config.init_from)  # where the weights came from
    elif config.resume:
        check_restart(config, folder)
    memory.refuse_oversized_state(config, device, world)
    batches = Batches(corpus, config.model, config.trainer.batch_size, config.seed)

    if config.trainer.preflight and world.rank == 0:
        preflight(config, ops, registry=registry)

    model = build_model(config.model, ops, seed=config.seed).train()
    if start.weights:
        try:
            model.load_state_dict(start.weights())
        except RuntimeError as error:
            raise UsageError(f"The saved weights don't fit the model: {error}") from error
    memory.refuse_oversized_batch(model, ops, config, world)
    train_step = TrainStep(model, ops, config, world)
    if resumed:
        saved = resumed.optimizer_state()
        for name, tensor in train_step.optimizer.state().items():
            if name in saved:  # a run that wasn't in fp16 has no loss scale
                assign(tensor, saved[name])

    result = replace(
        resumed.result if resumed else RunResult(),
        status="running",
        best_val_loss=best.result.best_val_loss if best else None,
    )
    if resumed and resumed.step == config.trainer.steps:
        # No step is left, so the folder goes on describing the ones that were taken.
        trainer = replace(resumed.config.trainer, steps=resumed.step)
        recorded = replace(resumed.config, trainer=trainer)
        if resumed.step != resumed.config.trainer.steps:
            result.val_loss = None  # cut short to this step, which may not have been validated
    else:
        recorded = config
        result.ops, result.processes = ops.names, world.size
        result.device = torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu"
        result.precision = next(k for k, v in PRECISIONS.items() if getattr(torch, v) == dtype)
        result.cuda_graphs = train_step.uses_graphs
    world.largest(0)  # every rank has read the folder, so the first may change it
    if world.rank == 0:
        _open_folder(recorded, folder, resumed)
    tokenizer = corpus.tokenizer
    run = Run(
        config=config, folder=folder, ops=ops, model=model, tokenizer=tokenizer, result=result
    )
    return Prepared(run, batches, train_step, world, registry)


def _best_so_far(folder: Path) -> Checkpoint | None:
    """It may be from a later step than the one resumed, if the run was killed."""
    try:
        return newest_checkpoint(folder, "best")
    except Damaged as error:
        log.warning("%s The next validation replaces it.", str(error).splitlines()[0])
        return None


def _open_folder(config: Config, folder: Path, resumed: Checkpoint | None) -> None:
    write_config(folder, config)
    if resumed:
        set_aside_after(folder, resumed.step)
        announce_resume(config, resumed)
    elif config.resume:
        log.info("%s has no checkpoint yet, so the run starts from its first step.", folder)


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
