"""A command that takes settings, and how a composed config becomes the typed one of its job."""

from collections.abc import Callable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import lru_cache
from pathlib import Path
from typing import Any, Generic, TypeVar

from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.config_repository import IConfigRepository
from hydra.core.default_element import ResultDefault
from hydra.core.hydra_config import HydraConfig
from hydra.core.object_type import ObjectType
from omegaconf import DictConfig, OmegaConf, open_dict

from orthotrain.config import Config, flatten, no_effect
from orthotrain.errors import UsageError
from orthotrain.files import Files, write_files
from orthotrain.registry import Registry, default_registry, named_choices
from orthotrain.runs.folder import read_config
from orthotrain.runs.sources import config_of, open_source
from orthotrain.system.caches import caching_in
from orthotrain.system.logs import append_log, explain, printing_logs

Schema = TypeVar("Schema", bound=Config)


@dataclass
class Command(Generic[Schema]):
    """What `run_command` runs. A plugin that launches sweeps calls `configure` and `run_job`."""

    # Its config file is <name>.yaml under `orthotrain_config_path()`, which starts with
    # `defaults: [base, _self_]`. Without one it has train's.
    name: str
    schema: type[Schema]
    # Does one job in a folder, and may return a number for a sweeper to minimise. It must be at the
    # top level of a module, since a sweep sends it to other processes.
    task: Callable[[Schema, Path], float | None]
    needs_folder: bool = True  # a command that only prints needs none
    # Globs on the settings that a job with this config has no use for. The last one that matches a
    # key decides, and one that starts with ! marks the key as used.
    unused: Callable[[Schema], list[str]] | None = None

    def defaults(self) -> DictConfig:
        """The schema, with a key for each op and each plugin that has options. Don't change it."""
        schema: type = self.schema
        return _defaults(schema, default_registry())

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
            for name in _options_of_other_optimizers(optimizer.get("name")):
                optimizer["options"].pop(name, None)
        return values

    def configure(self, composed: DictConfig) -> Schema:
        """The typed config of a job."""
        config = self.typed(self.values(composed))
        if config.branch_from:
            raise UsageError(
                f"branch_from starts a run, which {self.name} doesn't. For a run's shape and "
                "weights, use init_from."
            )
        globs = self.unused(config) if self.unused else []
        for key in sorted(named_settings(with_model_size=False)) if globs else ():
            if _matches(key, globs):
                no_effect(key, f"this {self.name} command has no use for it")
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
        if HydraConfig.get().runtime.choices.get("experiment") == "finetune":
            _require_source(config.init_from)
        # A size such as model=baby counts only against `init_from`, whose shape must agree with it.
        config.mark_as_named(named_settings(with_model_size=bool(config.init_from)))
        if config.model.mlp_ratio and "model.mlp_width" in _typed_keys():
            raise UsageError(
                f"model.mlp_ratio={config.model.mlp_ratio} sets model.mlp_width, so that can't be "
                "given too.\nLeave it out, or set model.mlp_ratio=null."
            )
        typed: Schema = config
        return typed

    def run(self, config: Schema, folder: Path, record: Files) -> None:
        """Run a job outside a sweep. `record` has the files of Hydra's .hydra/."""
        write_files(folder, record)
        self.run_job(config, folder)

    def run_job(self, config: Schema, folder: Path) -> float | None:
        """Call the task. A sweep does this in a process of its own."""
        with printing_logs(), caching_in(config.data.cache_dir):
            return self.task(config, folder)

    def existing_folder(self, config: Schema) -> Path | None:
        """The folder that the job goes on in, if it needs no new one."""
        return None

    def record_failure(self, folder: Path, composed: DictConfig, error: BaseException) -> None:
        """Log the error in the folder of a sweep's job, in case its process died first."""
        append_log(folder / f"{self.name}.log", explain(error))


@lru_cache(maxsize=8)
def _defaults(schema: type, registry: Registry) -> DictConfig:
    node: DictConfig = OmegaConf.structured(schema)
    node.ops = dict.fromkeys(registry.ops, "auto")
    node.plugins = {one.name: one.options() for one in registry.plugins if one.options}
    return node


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


def named_settings(*, with_model_size: bool = True) -> set[str]:
    """The dotted keys on the current job's command line, and in the files that it chose.

    Without `with_model_size`, the keys that only come with a size such as model=baby are left out.
    """
    named = _typed_keys() - set(HydraConfig.get().runtime.choices)
    for file in _chosen_files():
        if with_model_size or not file["path"].startswith(("model/", "bench_model/")):
            named.update(file["settings"])
    return {key for key in named if key.partition(".")[0] not in ("defaults", "hydra")}


def _options_of_other_optimizers(name: object) -> set[str]:
    """The `optimizer.options` that a file gave to its own optimizer, which `name` has replaced."""
    theirs, kept = set[str](), _typed_keys()
    for file in _chosen_files():
        (kept if file["optimizer"] in (None, name) else theirs).update(file["settings"])
    keys = theirs - kept - (theirs if "optimizer.options" in kept else set())
    return {key.split(".")[2] for key in keys if key.startswith("optimizer.options.")}


def _typed_keys() -> set[str]:
    return {one.lstrip("+~").partition("=")[0] for one in HydraConfig.get().overrides.task}


def _chosen_files() -> list[dict[str, Any]]:
    """What `FileNotingLoader` noted of the current job's files, short of the default size."""
    runtime: Any = HydraConfig.get().runtime
    files: Any = OmegaConf.to_container(runtime.files)
    return [file for file in files if file["path"] != "model/tiny" or "model" in _typed_keys()]


class FileNotingLoader(ConfigLoaderImpl):
    """Notes in `hydra.runtime.files` which settings each config file names.

    They are at hand only while a config is composed, and so travel with it to a sweep's job.
    """

    def get_group_options(
        self,
        group_name: str,
        results_filter: ObjectType | None = ObjectType.CONFIG,
        config_name: str | None = None,
        overrides: list[str] | None = None,
    ) -> list[str]:
        if config_name is None and not overrides:  # for --help, Hydra would copy every config often
            return self.repository.get_group_options(group_name, results_filter)
        return super().get_group_options(group_name, results_filter, config_name, overrides)

    def _compose_config_from_defaults_list(
        self, defaults: list[ResultDefault], repo: IConfigRepository
    ) -> DictConfig:
        files = []
        for file in defaults:
            path = file.config_path or ""
            is_shared = path in ("schema", "base") or path.startswith("hydra/")
            if not is_shared and (loaded := repo.load_config(path)):
                values: Any = OmegaConf.to_container(loaded.config)
                named = flatten(values, f"{file.package}." if file.package else "")
                optimizer = named.get("optimizer.name")
                files.append({"path": path, "settings": list(named), "optimizer": optimizer})
        composed = super()._compose_config_from_defaults_list(defaults, repo)
        with open_dict(composed.hydra.runtime):
            composed.hydra.runtime.files = files
        return composed


def _require_source(init_from: str | None) -> str:
    if not init_from:
        raise UsageError(
            "A fine-tune needs a model to start from. Set init_from to a run's folder, or to a "
            "Hugging Face model's folder or hub name."
        )
    return init_from


def _source(key: str, most: float | None = None, *, _root_: DictConfig) -> float:
    """`${source:KEY}`: its `dropout`, `attention_dropout` or `sequence_length`, up to `most`."""
    if _root_.resume not in (None, "auto"):
        model = read_config(Path(_root_.resume).expanduser()).model
    else:  # nothing is built from the source here, so none of its code is imported
        model = config_of(open_source(_require_source(_root_.init_from), trust_code=True)).model
    values = {
        "dropout": model.dropout,
        "attention_dropout": model.attention_p,
        "sequence_length": model.sequence_length,
    }
    return values[key] if most is None else min(values[key], most)


# On import, since a launcher may run a job in a fresh process.
OmegaConf.register_new_resolver("source", _source, replace=True)
