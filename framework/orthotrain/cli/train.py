"""`orthotrain train`."""

from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from omegaconf import DictConfig
from omegaconf.errors import OmegaConfBaseException

from orthotrain.cli.app import compose, run_command
from orthotrain.cli.command import Command, named_settings
from orthotrain.config import Config
from orthotrain.errors import UsageError
from orthotrain.files import Files
from orthotrain.registry import default_registry, named_choices
from orthotrain.runs.branches import inherited, open_trunk, resume_and_branch
from orthotrain.runs.folder import (
    RESULT,
    FolderLost,
    holds_a_run,
    is_locked,
    json_or_empty,
    read_config,
    record_failure,
    refuse_other_folder,
    write_config,
)
from orthotrain.trainer import Trainer


def main(argv: list[str]) -> None:
    run_command(TrainCommand("train", Config, train), argv)


def load_config(*overrides: str) -> Config:
    """The config that `orthotrain train` would run, given the same arguments."""
    return compose(TrainCommand("train", Config, train), list(overrides))


def train(config: Config, folder: Path, record: Files | None = None) -> float | None:
    trainer = Trainer(config, None if config.resumed_folder else folder)
    trainer.first_files = record or {}
    return trainer.fit().val_loss


class TrainCommand(Command[Config]):
    def configure(self, composed: DictConfig) -> Config:
        """With `resume=FOLDER` or `branch_from`, saved settings stand in for the defaults."""
        values, named_before = self.values(composed), set[str]()
        if values.get("resume") not in (None, "auto"):
            if values.get("branch_from"):
                raise resume_and_branch(values["resume"])
            folder = Path(values["resume"]).expanduser()
            stored = read_config(folder)
            named_before = stored.named_settings()
            values["resume"] = str(folder.absolute())  # hydra.job.chdir may follow
            values = self._over(stored, values)
        elif values.get("branch_from"):
            trunk, trusts = open_trunk(values["branch_from"]), bool(values.get("trust_code"))
            stored = inherited(trunk, named_settings(), trust_code=trusts)
            values = self._over(stored, values) | {"branch_from": stored.branch_from}
        config, registry = self.typed(values), default_registry()
        config.mark_as_named(named_before)
        for op, name in named_choices(config.ops, registry).items():
            registry.find(op, name, torch.device("cpu"))  # a mistyped name needs no folder
        return config

    def _over(self, stored: Config, values: dict[str, Any]) -> dict[str, Any]:
        saved, defaults = asdict(stored), self.values(self.defaults())
        for section in "ops", "plugins":  # another machine may lack a plugin that went unused
            saved[section] = {
                key: value
                for key, value in saved[section].items()
                if key in defaults[section] or (section == "ops" and value != "auto")
            }
        return _override_saved(values, defaults, saved, named_settings())

    def run(self, config: Config, folder: Path, record: Files) -> None:
        """The record is written only once the folder is known to be this run's."""
        train(config, folder, record)

    def existing_folder(self, config: Config) -> Path | None:
        return config.resumed_folder

    def record_failure(self, folder: Path, composed: DictConfig, error: BaseException) -> None:
        """Record the error if the trainer couldn't, because it never started or was killed."""
        if isinstance(error, FolderLost) or not folder.is_dir():
            return
        try:
            refuse_other_folder(folder)
        except UsageError:  # its files are someone else's
            return
        status = json_or_empty(folder / RESULT).get("status")
        if status is None and not holds_a_run(folder):
            values = {}
            with suppress(UsageError, OmegaConfBaseException):  # which may be why the job failed
                values = self.values(composed)
            write_config(folder, values)
        was_killed = status == "running" and not isinstance(error, UsageError)
        if (status is None or was_killed) and not is_locked(folder):
            record_failure(folder, error)


def _override_saved(
    values: dict[str, Any],
    defaults: dict[str, Any],
    saved: dict[str, Any],
    named: set[str],
    prefix: str = "",
) -> dict[str, Any]:
    """`saved`, but for the values that were named on the command line or aren't the default."""
    merged = dict(saved)
    for key, value in values.items():
        if isinstance(value, dict) and prefix + key != "model.rope_scaling":  # that is one value
            inner = [x if isinstance(x := one.get(key), dict) else {} for one in (defaults, saved)]
            merged[key] = _override_saved(value, inner[0], inner[1], named, f"{prefix}{key}.")
        elif key not in saved or prefix + key in named or value != defaults.get(key):
            merged[key] = value
    return merged
