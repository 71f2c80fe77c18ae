"""What a composed config doesn't show: which settings were named, and `${source:KEY}`'s value."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from orthotrain.config import flatten
from orthotrain.errors import UsageError
from orthotrain.runs.folder import read_config
from orthotrain.runs.sources import config_of, open_source


def named_settings(*, with_model_size: bool = True) -> set[str]:
    """The dotted keys on the current job's command line, and in the files that it chose.

    Without `with_model_size`, the keys that only come with a size such as model=baby are left out.
    """
    named = _typed_keys() - set(HydraConfig.get().runtime.choices)
    for path, settings in _chosen_files():
        if with_model_size or not path.startswith(("model/", "bench_model/")):
            named |= settings.keys()
    return {key for key in named if key.partition(".")[0] not in ("defaults", "hydra")}


def options_of_other_optimizers(name: object) -> set[str]:
    """The `optimizer.options` that a file gave to its own optimizer, which `name` has replaced."""
    theirs, kept = set[str](), _typed_keys()
    for _, settings in _chosen_files():
        (kept if settings.get("optimizer.name", name) == name else theirs).update(settings)
    keys = theirs - kept - (theirs if "optimizer.options" in kept else set())
    return {key.split(".")[2] for key in keys if key.startswith("optimizer.options.")}


def _typed_keys() -> set[str]:
    return {one.lstrip("+~").partition("=")[0] for one in HydraConfig.get().overrides.task}


def _chosen_files() -> Iterator[tuple[str, dict[str, Any]]]:
    """Each config file that the job chose beyond the defaults, with its settings by dotted key."""
    hydra, loader = HydraConfig.get(), GlobalHydra.instance().config_loader()
    overrides, defaults = list(hydra.overrides.task), ["schema", "base"]
    defaults += [] if "model" in _typed_keys() else ["model/tiny"]
    for file in loader.compute_defaults_list(
        hydra.job.config_name, overrides, RunMode.RUN
    ).defaults:
        path = file.config_path or ""
        if path in defaults or path.startswith("hydra/"):
            continue
        for source in [one for one in loader.get_sources() if one.is_config(path)][:1]:
            values: Any = OmegaConf.to_container(source.load_config(path).config)
            yield path, flatten(values, f"{file.package}." if file.package else "")


def register_resolvers() -> None:
    OmegaConf.register_new_resolver("source", _source, replace=True)


def require_source(init_from: str | None) -> str:
    if not init_from:
        raise UsageError(
            "A fine-tune needs a model to start from. Set init_from to a run's folder, or to a "
            "Hugging Face model's folder or hub name."
        )
    return init_from


def _source(key: str, most: float | None = None, *, _root_: DictConfig) -> float:
    """The source's `dropout`, `attention_dropout` or `sequence_length`, up to `most`."""
    if _root_.resume not in (None, "auto"):
        model = read_config(Path(_root_.resume).expanduser()).model
    else:  # nothing is built from the source here, so none of its code is imported
        model = config_of(open_source(require_source(_root_.init_from), trust_code=True)).model
    values = {
        "dropout": model.dropout,
        "attention_dropout": model.attention_p,
        "sequence_length": model.sequence_length,
    }
    return values[key] if most is None else min(values[key], most)
