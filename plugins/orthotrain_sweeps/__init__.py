"""Runs the jobs of `-m` under any of Hydra's launchers, and has `orthotrain report`."""

from typing import Any

import orthotrain


@orthotrain.hookimpl
def orthotrain_config_path() -> str:
    return "pkg://orthotrain_sweeps.conf"


@orthotrain.hookimpl
def orthotrain_sweep(command: "orthotrain.Command[Any]", config: Any) -> None:
    from orthotrain_sweeps.sweepers import run_sweep  # it imports Hydra

    run_sweep(command, config)
