"""`orthotrain train`."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf

from orthotrain.cli.app import run_command
from orthotrain.cli.command import Command
from orthotrain.config import Config, flatten
from orthotrain.errors import UsageError
from orthotrain.registry import default_registry, named_choices
from orthotrain.runs.claiming import record_failure
from orthotrain.runs.folder import (
    RESULT,
    holds_a_run,
    is_locked,
    read_config,
    read_json,
    write_config,
)
from orthotrain.trainer import Trainer


def main(argv: list[str]) -> None:
    run_command(TrainCommand("train", Config, train), argv)


def train(config: Config, folder: Path) -> float | None:
    return Trainer(config, folder).fit().val_loss


class TrainCommand(Command[Config]):
    def configure(self, composed: DictConfig) -> Config:
        """With `resume=FOLDER`, the run's saved settings stand in for the defaults."""
        values = self.values(composed)
        if values.get("resume") not in (None, "auto"):
            folder = Path(values["resume"]).expanduser()
            saved = asdict(read_config(folder))
            values["resume"] = str(folder.absolute())  # hydra.job.chdir may follow
            named = {one.lstrip("+").partition("=")[0] for one in composed.hydra.overrides.task}
            for group, choice in HydraConfig.get().runtime.choices.items():
                if group in named:
                    named |= _keys_set_by(group, choice)
            defaults = self.values(self.defaults())
            for section in "ops", "plugins":  # another machine may lack a plugin that went unused
                saved[section] = {
                    key: value
                    for key, value in saved[section].items()
                    if key in defaults[section] or (section == "ops" and value != "auto")
                }
            values = _over_saved(values, defaults, saved, named)
        config, registry = self.typed(values), default_registry()
        for op, name in named_choices(config.ops, registry).items():
            registry.find(op, name, torch.device("cpu"))  # a mistyped name needs no folder
        return config

    def existing_folder(self, config: Config) -> Path | None:
        return None if config.resume in (None, "auto") else Path(str(config.resume))

    def record_failure(self, folder: Path, values: dict[str, Any], error: BaseException) -> None:
        """The trainer has done so, unless it never started or its process was killed."""
        status = read_json(folder / RESULT).get("status")
        if status is None and not holds_a_run(folder):
            write_config(folder, values)
        was_killed = status == "running" and not isinstance(error, UsageError)
        if (status is None or was_killed) and not is_locked(folder):
            record_failure(folder, error)


def _keys_set_by(group: str, choice: str) -> set[str]:
    """The settings in the file that `group=choice` picks."""
    for source in GlobalHydra.instance().config_loader().get_sources():
        if source.is_config(path := f"{group}/{choice}"):
            file = source.load_config(path)
            values: Any = OmegaConf.to_container(file.config)
            prefix = f"{file.header.get('package') or group}.".removeprefix("_global_.")
            return set(flatten(values, prefix))
    return set()


def _over_saved(
    values: dict[str, Any],
    defaults: dict[str, Any],
    saved: dict[str, Any],
    named: set[str],
    prefix: str = "",
) -> dict[str, Any]:
    """`saved`, but for the values that were named on the command line or aren't the default."""
    merged = dict(saved)
    for key, value in values.items():
        if isinstance(value, dict):
            inner = defaults.get(key, {}), saved.get(key, {})
            merged[key] = _over_saved(value, *inner, named, f"{prefix}{key}.")
        elif key not in saved or prefix + key in named or value != defaults.get(key):
            merged[key] = value
    return merged
