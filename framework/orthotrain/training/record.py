"""What a run records of itself in its folder, besides checkpoints."""

import logging
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from pathlib import Path

from orthotrain.config import Config
from orthotrain.errors import UsageError
from orthotrain.optim import idle_update_ops, names_in_use
from orthotrain.registry import Ops, Registry, draws_own_masks, model_request, named_choices
from orthotrain.runs.environment import git_state, package_versions
from orthotrain.runs.folder import (
    RESULT,
    holds_a_run,
    locked,
    refuse_other_folder,
    write_config,
    write_json,
)
from orthotrain.runs.history import History
from orthotrain.runs.run import Run
from orthotrain.system.devices import device_name, precision_name
from orthotrain.system.world import World
from orthotrain.training.step import TrainStep

log = logging.getLogger(__name__)


def record_setup(
    run: Run, history: History, train_step: TrainStep, world: World, registry: Registry
) -> None:
    """Put how the run trains in its result. A resume with no step left keeps the earlier record."""
    config, ops, result = run.config, run.ops, run.result
    if result.steps >= config.trainer.steps:
        return
    result.ops = names_in_use(ops, config.optimizer, registry)
    result.processes, result.shared = world.size, False
    result.device, result.precision = device_name(ops.device), precision_name(ops.dtype)
    result.cuda_graphs = train_step.uses_graphs
    result.own_masks |= draws_own_masks(config.model, ops)
    result.exact_resume = not result.own_masks
    result.versions = package_versions(registry)
    result.git_commit, result.git_dirty = git_state()
    for note in slower_choices(config, ops, registry):
        log.info("%s", note)
    history.say_what_changed(result)


def write_result(run: Run) -> None:
    write_json(run.folder / RESULT, asdict(run.result))


@contextmanager
def saving_in(folder: Path, run: Run, world: World, *, is_own: bool) -> Iterator[None]:
    """Make `folder` the run's, for a checkpoint of a user's own loop. It must hold no other run."""
    with ExitStack() as stack:
        problem = None
        try:
            if world.rank == 0:
                refuse_other_folder(folder)
                stack.enter_context(locked(folder))
                if not is_own and holds_a_run(folder):
                    raise UsageError(f"{folder} already holds a run. Save in another folder.")
        except UsageError as error:
            problem = error
        if problem := world.from_first(problem):
            raise problem
        run.folder = folder
        run.result.status = "finished" if run.step >= run.config.trainer.steps else "stopped"
        yield
        if world.rank == 0:
            write_config(folder, run.config)
            write_result(run)
    world.barrier()


def slower_choices(config: Config, ops: Ops, registry: Registry) -> Iterator[str]:
    """A sentence for each reason why `auto` passed over a faster built-in implementation."""
    named, cases = named_choices(config.ops, registry), defaultdict(list)
    idle = idle_update_ops(config.optimizer, registry)
    for op, chosen in ops.implementations.items():
        offered = [x for x in registry.implementations if x.op == op and x.built_in]
        usable = [x for x in offered if x.runs_on(ops.device)]
        fastest = max(usable, key=lambda one: one.priority, default=chosen)
        if op in named or op in idle or fastest.priority <= chosen.priority:
            continue
        request = model_request(op, config.model, ops.device, ops.dtype, documents=ops.documents)
        parts = [x for x in registry.op(op).parts_in_use(request.arguments) if x in named]
        reasons = fastest.reasons(request) or [f"it would bypass ops.{x}={named[x]}" for x in parts]
        # Two plugins may offer one name, as PyTorch's and Triton's do with `flash`.
        other = f"{fastest.plugin}'s" if fastest.name == chosen.name else fastest.name
        cases["; ".join(reasons)].append(f"ops.{op}={chosen.name} (not {other})")
    for reason, settings in cases.items():
        yield f"auto passes over a faster implementation, since {reason}: {', '.join(settings)}."
