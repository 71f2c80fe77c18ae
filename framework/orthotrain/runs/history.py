"""Going on from what a run's earlier attempts left: what may change, and what must stay."""

import json
import logging
import re
import socket
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from orthotrain.config import Config, as_typed, flatten, must_stay_equal
from orthotrain.data import Corpus
from orthotrain.data.corpus import FINGERPRINT_PREFIX
from orthotrain.errors import UsageError
from orthotrain.masks import MASK_VERSION
from orthotrain.optim import learning_rate
from orthotrain.registry import Registry
from orthotrain.runs.checkpoints import (
    Checkpoint,
    Damaged,
    best_up_to,
    newest_checkpoint,
)
from orthotrain.runs.folder import (
    CONFIG,
    ORIGIN,
    RESULT,
    json_or_empty,
    read_config,
    refuse_untrusted_code,
)
from orthotrain.runs.own_code import code_digests, import_paths
from orthotrain.runs.run import RunResult
from orthotrain.system.world import World

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class History:
    """The checkpoints that earlier attempts left in a run's folder. A new run has none."""

    folder: Path
    latest: Checkpoint | None = None  # the one to resume from
    best: Checkpoint | None = None  # up to `latest`; or, without that, a killed run's only one
    best_val_loss: float | None = None  # over the steps up to `latest`
    config: Config | None = None  # what the run has trained with, if it got as far as training
    stopping: str | None = None  # why it was about to stop at `latest`, if it was killed just then

    @classmethod
    def read(cls, folder: Path | None, config: Config) -> "History":
        if not (folder and config.resume):
            return cls(folder or Path())
        if config.resume != "auto" and not config.trust_code:  # its settings are the stored ones
            named = config.named_settings()
            stored = [(key, path) for key, path in import_paths(config) if key not in named]
            refuse_untrusted_code(stored, folder, folder)
        latest, best, lowest = newest_checkpoint(folder), None, None
        try:
            best = best_up_to(folder, latest.step) if latest else newest_checkpoint(folder, "best")
            lowest = latest.result.best_val_loss if latest else None
        except Damaged as error:
            log.warning("%s The next validation replaces it.", str(error).splitlines()[0])
        if not best and lowest is not None:
            log.warning("The weights that had the best loss so far, %.4f, are gone.", lowest)

        result = json_or_empty(folder / RESULT)
        stopping = result.get("stopping") if latest and latest.step == result.get("steps") else None
        earlier = checkpoint.config if (checkpoint := latest or best) else None
        if earlier or result.get("ops"):
            with suppress(UsageError):  # the folder's has any change that came after the checkpoint
                earlier = read_config(folder)
        return cls(folder, latest, best, lowest, earlier, stopping)

    def best_needs_scoring(self, config: Config) -> bool:
        """Whether the best loss so far may not be what a validation would now make of it."""
        if (
            not self.latest
            or self.best_val_loss is None
            or self.latest.step == config.trainer.steps
        ):
            return False
        is_mixture = bool(self.latest.result.source_val_losses)  # releases weigh its losses anew
        return is_mixture or self.latest.config.trainer.eval_tokens != config.trainer.eval_tokens

    def refuse_other_maths(self, config: Config, corpus: Corpus, registry: Registry) -> None:
        """Refuse what would make the rest of the run another experiment."""
        if checkpoint := self.latest or self.best:
            _check_resume(config, corpus, checkpoint, registry)
        if self.latest:
            _check_origin(self.latest, code_digests(config), _plugin_choices(config, registry)[0])
            _check_plugins_of_older_run(self.latest, registry)
        elif config.resume:
            _check_restart(config, self.folder, registry)

    def result_so_far(self, config: Config) -> RunResult:
        assert self.latest
        result = replace(self.latest.result, status="running", best_val_loss=self.best_val_loss)
        result.stopping = None
        # A checkpoint of release 0.1.0 has no count of tokens.
        tokens = config.trainer.batch_size * config.model.sequence_length
        result.tokens_seen = result.tokens_seen or result.steps * tokens
        if self.latest.config.trainer.steps != config.trainer.steps == result.steps:
            # The run is cut short, to a step that may not have been validated.
            result.val_loss = None
        return result


def origin_of(config: Config, registry: Registry) -> dict[str, Any]:
    """The maths that a config doesn't hold, for the next resume to compare."""
    return {"code": code_digests(config), "plugin_choices": _plugin_choices(config, registry)[1]}


def _check_resume(
    config: Config, corpus: Corpus, checkpoint: Checkpoint, registry: Registry
) -> None:
    now, then = config.settings(), checkpoint.config.settings()
    changes = _changed_choices(now, then, registry, keys=now | then)
    if corpus.fingerprint != checkpoint.corpus:
        changes.append(
            f"another corpus (data.path={config.data.path} with data.tokenizer="
            f"{config.data.tokenizer} doesn't give the tokens that the run was trained on)"
        )
    if checkpoint.mask_version != MASK_VERSION:
        changes.append(f"mask version {MASK_VERSION} (the run has {checkpoint.mask_version})")
    if changes:
        raise _refusal(checkpoint, f" with {', '.join(changes)}: that alters the maths.")
    folder, steps = checkpoint.run_folder, config.trainer.steps
    if steps < checkpoint.step:
        raise UsageError(
            f"trainer.steps={steps} is behind {folder}, which has taken {checkpoint.step} steps.\n"
            f"Set trainer.steps to {checkpoint.step} or more."
        )


def _plugin_choices(config: Config, registry: Registry) -> tuple[dict[str, Any], dict[str, Any]]:
    """The plugins' options that are choices: all of them, and those of plugins that the run uses.

    A plugin is in use if one of its choices is changed, or if it takes part in every run.
    """
    choices: dict[str, Any] = {}
    in_use: dict[str, Any] = {}
    for plugin in (one for one in registry.plugins if one.options):
        name, options = plugin.name, registry.options(plugin.name, config.plugins)
        now, default = (
            json.loads(json.dumps(flatten(asdict(one), f"plugins.{name}."), default=str))
            for one in (options, registry.options(name, None))
        )
        own = {key: x for key, x in now.items() if must_stay_equal(key, {name: options})}
        choices |= own
        is_changed = any(x != default.get(key) for key, x in own.items())
        in_use |= own if is_changed or plugin.implements("orthotrain_listeners") else {}
    return choices, in_use


def _check_origin(latest: Checkpoint, digests: Mapping[str, str], choices: dict[str, Any]) -> None:
    """Refuse other code, and other choices of plugins, than the run has trained with so far."""
    origin, changes = json_or_empty(latest.run_folder / ORIGIN), []
    for setting, digest in origin.get("code", {}).items():
        if digests.get(setting, digest) != digest:
            changes.append(f"The code of {setting} has been edited.")
    for key, value in origin.get("plugin_choices", {}).items():
        if key not in choices:
            changes.append(f"The run has {key}={value}, and no installed plugin has that option.")
        elif choices[key] != value:
            changes.append(f"The run has {key}={value}, which is now {choices[key]}.")
    if changes:
        raise _refusal(latest, f", since the maths would be altered. {' '.join(changes)}")


def _check_plugins_of_older_run(latest: Checkpoint, registry: Registry) -> None:
    """Release 0.2.0 didn't record which options were choices, so any that was set may be one."""
    command = latest.run_folder / ".hydra/overrides.yaml"
    if latest.corpus.startswith(FINGERPRINT_PREFIX) or not command.is_file():
        return
    named = set(re.findall(r"\bplugins\.([\w-]+)[.=]", command.read_text(errors="replace")))
    if gone := named.intersection(latest.config.plugins) - {x.name for x in registry.plugins}:
        why = f"It set plugins.{min(gone)}, which may alter the maths."
        raise _refusal(latest, f" without the plugin {min(gone)}. {why}")


def _refusal(checkpoint: Checkpoint, why: str) -> UsageError:
    return UsageError(
        f"{checkpoint.run_folder} can't be resumed{why}\nUndo the change, or start a new run from "
        f"its weights: {as_typed('init_from', checkpoint.folder)}"
    )


def _check_restart(config: Config, folder: Path, registry: Registry) -> None:
    """With no checkpoint a run starts over. Refuse that if it would overwrite a different run."""
    result, then = json_or_empty(folder / RESULT), flatten(json_or_empty(folder / CONFIG))
    if result.get("status") == "finished":
        raise UsageError(
            f"{folder} holds a finished run with no checkpoint to go on from, and starting over "
            "would overwrite it.\nUse another folder."
        )
    changes = _changed_choices(config.settings(), then, registry, keys=then)
    if changes and result.get("steps"):
        raise UsageError(
            f"{folder} can't be resumed with {', '.join(changes)}: that alters the maths.\n"
            "Undo the change, or use another folder."
        )


def _changed_choices(
    now: dict[str, Any], then: dict[str, Any], registry: Registry, *, keys: Iterable[str]
) -> list[str]:
    """A phrase for each of `keys` that is a choice, and that differs from the run's."""
    options = {plugin.name: plugin.options() for plugin in registry.plugins if plugin.options}
    # A script's config leaves out the plugins' options that it doesn't set.
    defaults = flatten({name: asdict(one) for name, one in options.items()}, "plugins.")
    # The run's values have been through JSON, which turns a tuple into a list.
    now, then = (json.loads(json.dumps(defaults | x, default=str)) for x in (now, then))
    return [
        f"{key}={now.get(key)} (the run has {then.get(key)})"
        for key in keys
        if now.get(key) != then.get(key) and must_stay_equal(key, options)
    ]


def announce_resume(config: Config, checkpoint: Checkpoint) -> None:
    step, before, steps = checkpoint.step, checkpoint.config.trainer.steps, config.trainer.steps
    log.info("Resuming from step %d of %d, in %s", step, steps, checkpoint.folder)
    if steps not in (before, step):
        log.info(
            "trainer.steps goes from %d to %d, so the learning rate schedule now ends at step %d: "
            "the rate was %.3g at step %d, and will be %.3g at the next.",
            *(before, steps, steps),
            *(learning_rate(config.optimizer, step, before), step),
            learning_rate(config.optimizer, step + 1, steps),
        )


def refuse_different_checkpoints(resumed: Checkpoint | None, folder: Path, world: World) -> None:
    """Only the first rank writes checkpoints, so a machine with a disk of its own lacks them."""
    if not world.spans_machines:
        return
    own = f"has step {resumed.step}" if resumed else "has no checkpoint"
    (first_host, first), *others = world.gather((socket.gethostname(), own))
    for host, theirs in others:
        if theirs != first:
            raise UsageError(
                f"The machines can't resume {folder} together: {first_host} {first}, and {host} "
                f"{theirs}.\nPut the folder on a file system that they share, or copy the newest "
                "one to every machine."
            )
