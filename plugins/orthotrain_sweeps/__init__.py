"""Runs the jobs of `-m` under any of Hydra's launchers, and has `orthotrain report`."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import orthotrain


@orthotrain.hookimpl
def orthotrain_config_path() -> str:
    return "pkg://orthotrain_sweeps.conf"


@orthotrain.hookimpl
def orthotrain_sweep(
    command: "orthotrain.Command[Any]", folder: Path, launch: Callable[[Any], None]
) -> None:
    from orthotrain_sweeps.jobs import Sweep  # it imports Hydra

    sweep = Sweep(command, folder)
    with sweep.supervised():
        launch(sweep)
