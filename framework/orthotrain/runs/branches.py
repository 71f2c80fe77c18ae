"""`branch_from`: a new run that goes on from a checkpoint of another, which is its trunk."""

import logging
from collections.abc import Collection
from dataclasses import asdict, fields, replace
from pathlib import Path

from orthotrain.config import Config, as_typed
from orthotrain.errors import UsageError
from orthotrain.optim import learning_rate
from orthotrain.runs.checkpoints import Checkpoint
from orthotrain.runs.folder import MANIFEST, refuse_untrusted_code
from orthotrain.runs.own_code import import_paths
from orthotrain.runs.run import RunResult
from orthotrain.runs.sources import find_checkpoint

log = logging.getLogger(__name__)

_SECTIONS = "model", "adapter", "data", "objective", "optimizer", "trainer"


def open_trunk(name: str | Path) -> Checkpoint:
    trunk = find_checkpoint(name)
    if not trunk.can_resume:
        raise UsageError(
            f"branch_from={name} has weights alone, and a branch needs the optimizer's state.\n"
            f"Name a step-N checkpoint, or take only the weights: {as_typed('init_from', name)}"
        )
    return trunk


def inherited(trunk: Checkpoint, named: Collection[str], *, trust_code: bool) -> Config:
    """The trunk's settings, as a branch's defaults. Naming an import path vouches for it."""
    if not trust_code:
        paths = [(key, path) for key, path in import_paths(trunk.config) if key not in named]
        refuse_untrusted_code(paths, trunk.folder, trunk.run_folder)
    return replace(trunk.config, init_from=None, branch_from=str(trunk.folder.absolute()))


def with_trunk_settings(config: Config) -> Config:
    """For a script that has named `branch_from`: the trunk's value of each setting that it hasn't.

    A config that was read from a command line or a folder names no such thing, and is complete.
    """
    if not (config.branch_from and "branch_from" in config.named):
        return config
    if config.resumed_folder:
        raise resume_and_branch(config.resume)
    own = {
        section: {x.name: getattr(part, x.name) for x in fields(part) if part.is_set(x.name)}
        for section, part in ((name, getattr(config, name)) for name in _SECTIONS)
    }
    named = {f"{section}.{name}" for section, values in own.items() for name in values}
    theirs = inherited(open_trunk(config.branch_from), named, trust_code=config.trust_code)
    values = asdict(theirs)
    for section, given in own.items():
        if "options" in given and not given.keys() & {"name", "_target_", "block"}:
            given["options"] = values[section]["options"] | given["options"]
        values[section] |= given
    values |= {name: getattr(config, name) for name in ("resume", "init_from", "trust_code")}
    values |= {name: values[name] | getattr(config, name) for name in ("ops", "plugins")}
    merged = Config.from_dict(values | ({"seed": config.seed} if config.is_set("seed") else {}))
    merged.mark_as_named(named)
    return merged


def resume_and_branch(resume: object) -> UsageError:
    return UsageError(
        f"resume={resume} goes on with that run, and branch_from starts a new one.\n"
        "Leave one of them out."
    )


def trunk_for(config: Config) -> Checkpoint:
    """The checkpoint in `branch_from`, if a run with these settings can go on from it."""
    trunk = open_trunk(str(config.branch_from))
    source, optimizer = f"branch_from={config.branch_from}", trunk.config.optimizer.name
    if config.init_from:
        raise UsageError(f"{source} brings weights, and so does init_from. Leave one of them out.")
    if config.optimizer.name != optimizer:
        raise UsageError(
            f"optimizer.name={config.optimizer.name} can't use the state in {source}, which is "
            f"that of {optimizer}.\nTo take only the weights: {as_typed('init_from', trunk.folder)}"
        )
    if config.trainer.steps <= trunk.step:
        raise UsageError(
            f"{source} is at step {trunk.step}, so trainer.steps={config.trainer.steps} leaves the "
            "branch no step.\nSet trainer.steps to its last step, counted from the trunk's first."
        )
    return trunk


def refuse_trunks_folder(config: Config, folder: Path) -> None:
    """For a config that `with_trunk_settings` has completed."""
    if not config.branch_from or config.resumed_folder:
        return
    source, folder = Path(config.branch_from).expanduser().resolve(), folder.resolve()
    if folder in (source, source.parent.parent) and (source / MANIFEST).exists():
        raise UsageError(f"{folder} is what the branch starts from. Give it a folder of its own.")


def reads_same_data(config: Config, trunk: Checkpoint) -> bool:
    return replace(config.data, cache_dir=None) == trunk.config.data


def first_result(config: Config, trunk: Checkpoint) -> RunResult:
    """The trunk's counts, and the branch's place in the data. Its validations are its own."""
    then, earlier = trunk.result, trunk.config
    samples = then.branch_sample + (trunk.step - then.branch_step) * earlier.trainer.batch_size
    tokens = samples * earlier.model.sequence_length
    # The groups decide which weights a copy of the model shares with it.
    holds_the_same = config.objective == earlier.objective
    holds_the_same &= config.optimizer.groups == earlier.optimizer.groups
    return RunResult(
        steps=trunk.step,
        tokens_seen=then.tokens_seen or tokens,
        flops=then.flops,
        branch_step=trunk.step,
        branch_sample=tokens // config.model.sequence_length,
        # Divergence is judged by the first loss, which says nothing of other data or another loss.
        first_loss=then.first_loss
        if reads_same_data(config, trunk) and config.objective == earlier.objective
        else None,
        held_checksum=then.held_checksum if holds_the_same else None,
        own_masks=then.own_masks,
    )


def announce_branch(config: Config, trunk: Checkpoint) -> None:
    step, steps, earlier = trunk.step, config.trainer.steps, trunk.config
    now, then = config.settings(), earlier.settings()
    keys = [key for key in now if config.is_choice(key) and not key.endswith("_from")]
    changes = " ".join(f"{key}={now[key]}" for key in keys if now[key] != then.get(key))
    log.info("Branching at step %d of %s, with %s", step, trunk.folder, changes or "no change")
    taken = [learning_rate(earlier.optimizer, n, earlier.trainer.steps) for n in (1, step)]
    if taken != [learning_rate(config.optimizer, n, steps) for n in (1, step)]:
        log.info(
            "A run that was planned with these settings would have had other rates so far. The "
            "rate was %.3g at step %d, and will be %.3g at the next.",
            *(taken[1], step, learning_rate(config.optimizer, step + 1, steps)),
        )
