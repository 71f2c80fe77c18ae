"""Which settings a command names. In a composed config, they can look just like defaults."""

from typing import Any

from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import OmegaConf

from orthotrain.config import flatten


def named_settings(*, with_model_size: bool = True) -> set[str]:
    """The dotted keys on the current job's command line, and in the files that it chose.

    Without `with_model_size`, the keys that only come with a size such as model=baby are left out.
    """
    hydra, loader = HydraConfig.get(), GlobalHydra.instance().config_loader()
    overrides = list(hydra.overrides.task)
    typed = {one.lstrip("+~").partition("=")[0] for one in overrides}
    named = typed - set(hydra.runtime.choices)
    files = loader.compute_defaults_list(hydra.job.config_name, overrides, RunMode.RUN).defaults
    for file in files:
        path = file.config_path or ""
        is_default = path in ("schema", "base") or (path == "model/tiny" and "model" not in typed)
        is_size = path.startswith(("model/", "bench_model/"))
        if is_default or path.startswith("hydra/") or (is_size and not with_model_size):
            continue
        for source in [one for one in loader.get_sources() if one.is_config(path)][:1]:
            values: Any = OmegaConf.to_container(source.load_config(path).config)
            named |= set(flatten(values, f"{file.package}." if file.package else ""))
    return {key for key in named if key.partition(".")[0] not in ("defaults", "hydra")}
