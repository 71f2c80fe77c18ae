"""What sets one Hydra command apart from the others."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, Generic, TypeVar

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf

from orthotrain.caches import caching_in
from orthotrain.cli.given import (
    named_settings,
    options_of_other_optimizers,
    register_resolvers,
    require_source,
)
from orthotrain.config import Config
from orthotrain.errors import UsageError
from orthotrain.hub import Files, write_files
from orthotrain.logs import append_log, explain
from orthotrain.registry import default_registry, named_choices

log = logging.getLogger(__name__)

Schema = TypeVar("Schema", bound=Config)

register_resolvers()  # on import, since a launcher may run a job in a fresh process


@dataclass
class Command(Generic[Schema]):
    name: str
    schema: type[Schema]
    task: Callable[[Schema, Path], float | None]
    needs_folder: bool = True  # a command that only prints needs none
    # Globs on the settings that a job with this config has no use for. The last one that matches a
    # key decides, and one that starts with ! marks the key as used.
    unused: Callable[[Schema], list[str]] | None = None

    def defaults(self) -> DictConfig:
        """The schema, with a key for each op in the registry and each plugin that has options."""
        registry = default_registry()
        node: DictConfig = OmegaConf.structured(self.schema)
        node.ops = dict.fromkeys(registry.ops, "auto")
        node.plugins = {one.name: one.options() for one in registry.plugins if one.options}
        return node

    def values(self, composed: DictConfig) -> dict[str, Any]:
        """A job's settings as plain values, with interpolations resolved."""
        values: dict[str, Any] = {
            str(key): OmegaConf.to_container(node, resolve=True, throw_on_missing=True)
            if OmegaConf.is_config(node := composed[key])
            else node
            for key in composed
            if key != "hydra"
        }
        if isinstance(optimizer := values.get("optimizer"), dict) and optimizer.get("options"):
            for name in options_of_other_optimizers(optimizer.get("name")):
                optimizer["options"].pop(name, None)
        return values

    def configure(self, composed: DictConfig) -> Schema:
        """The typed config of a job."""
        config = self.typed(self.values(composed))
        if self.unused:
            globs = self.unused(config)
            named = sorted(named_settings(with_model_size=False))
            if keys := [key for key in named if _matches(key, globs)]:
                log.warning("This %s command has no use for %s.", self.name, ", ".join(keys))
        return config

    def typed(self, values: dict[str, Any]) -> Schema:
        try:
            config: Any = OmegaConf.to_object(OmegaConf.merge(self.defaults(), _literal(values)))
        except (OverflowError, TypeError) as error:  # such as a list where a mapping belongs
            raise UsageError(f"A setting has a value of the wrong kind: {error}") from error
        registry = default_registry()
        config.ops = dict.fromkeys(registry.ops, "auto") | named_choices(config.ops, registry)
        for plugin in config.plugins:
            registry.options(plugin, config.plugins)  # refuses those of a plugin that has none
        # A size such as model=baby counts only against `init_from`, whose shape must agree with it.
        if HydraConfig.get().runtime.choices.get("experiment") == "finetune":
            require_source(config.init_from)
        config.mark_as_named(named_settings(with_model_size=bool(config.init_from)))
        typed: Schema = config
        return typed

    def run(self, config: Schema, folder: Path, record: Files) -> None:
        """Run a job outside a sweep. `record` has the files of Hydra's .hydra/."""
        write_files(folder, record)
        with caching_in(config.data.cache_dir):
            self.task(config, folder)

    def existing_folder(self, config: Schema) -> Path | None:
        """The folder that the job goes on in, if it needs no new one."""
        return None

    def record_failure(self, folder: Path, values: dict[str, Any], error: BaseException) -> None:
        """Log the error in the folder of a sweep's job, in case its process died first."""
        append_log(folder / f"{self.name}.log", explain(error))


def _matches(key: str, globs: list[str]) -> bool:
    matching = [glob for glob in globs if fnmatchcase(key, glob.removeprefix("!"))]
    return bool(matching) and not matching[-1].startswith("!")


def _literal(value: Any) -> Any:
    """Keeps a resolved string from being read as an interpolation a second time."""
    if isinstance(value, dict):
        return {key: _literal(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_literal(item) for item in value]
    return value.replace("${", r"\${") if isinstance(value, str) else value
