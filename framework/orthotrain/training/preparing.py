"""From a config to a run that is ready for its next step. What can be refused is refused here."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from orthotrain.config import PRECISIONS, Config
from orthotrain.data import Batches, load_corpus
from orthotrain.devices import choose_dtype
from orthotrain.errors import UsageError
from orthotrain.model import build_model
from orthotrain.registry import Registry, bind
from orthotrain.training import memory
from orthotrain.training.checkpoints import Checkpoint, Damaged, newest_checkpoint, set_aside_after
from orthotrain.training.folder import write_config
from orthotrain.training.parallel import assign
from orthotrain.training.profiling import named_range
from orthotrain.training.run import Run, RunResult
from orthotrain.training.starting import announce_resume, check_restart, check_resume, choose_start
from orthotrain.training.step import TrainStep
from orthotrain.training.world import World

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Prepared:
    run: Run
    batches: Batches
    train_step: TrainStep
    world: World
    registry: Registry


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

    third_party = any(not one.built_in for one in ops.implementations.values())
    if third_party and config.trainer.preflight and world.rank == 0:
        from orthotrain.gates import preflight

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
