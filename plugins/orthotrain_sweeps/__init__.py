"""Runs the jobs of `-m` under any of Hydra's launchers, and has `orthotrain report`.

A sweep starts in sweepers.py, which gives each job a folder (folders.py) and has a launcher run it:
our own (pool.py, with worker.py in each process) or one of Hydra's. Under either, jobs.py records
how each job ended, in a hidden folder that is called the ledger.
"""

import os
from dataclasses import dataclass
from typing import Any

import orthotrain


@dataclass
class Options:
    jobs: int | None = None  # the most that run at a time; as many as are worth it when unset


@orthotrain.hookimpl
def orthotrain_options() -> type:
    return Options


@orthotrain.hookimpl
def orthotrain_listeners(run: "orthotrain.Run") -> "list[orthotrain.Listener]":
    from orthotrain_sweeps.sharing import LEDGER, Sharing  # it imports torch

    return [Sharing(os.environ[LEDGER])] if LEDGER in os.environ else []


@orthotrain.hookimpl
def orthotrain_config_path() -> str:
    return "pkg://orthotrain_sweeps.conf"


@orthotrain.hookimpl
def orthotrain_sweep(command: "orthotrain.Command[Any]", config: Any) -> None:
    from orthotrain_sweeps.sweepers import run_sweep  # it imports Hydra

    run_sweep(command, config)
