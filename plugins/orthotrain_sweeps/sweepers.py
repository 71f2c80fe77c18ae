"""Starts a sweep's sweeper, and stands between it and the launcher to leave out what is done."""

import logging
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from hydra._internal.callbacks import Callbacks
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString
from hydra.core.plugins import Plugins
from hydra.core.utils import JobReturn, JobStatus
from hydra.types import HydraContext
from omegaconf import DictConfig, OmegaConf

from orthotrain import Command, UsageError, no_effect, read_run, require
from orthotrain_sweeps import launchers
from orthotrain_sweeps.folders import Folders, Job
from orthotrain_sweeps.halving import Halving
from orthotrain_sweeps.jobs import Sweep
from orthotrain_sweeps.pool import Pool
from orthotrain_sweeps.searches import prepare_search

log = logging.getLogger("orthotrain.sweeps")

_ONE_FOLDER = (
    "resume={run} goes on in that run's folder, so it can't be several jobs of a sweep.\n"
    "To start each job from it in a folder of its own, use branch_from={run}. To resume a sweep, "
    "use resume=auto with its hydra.sweep.dir."
)


def run_sweep(command: Command[Any], config: DictConfig) -> None:
    """As Hydra's own `multirun` does."""
    HydraConfig.instance().set_config(config)
    OmegaConf.set_readonly(config.hydra, False)
    hydra, loader = config.hydra, GlobalHydra.instance().config_loader()
    arguments = [str(one) for one in OmegaConf.to_container(hydra.overrides.task) or ()]
    listed = [f"{key}={x}" for key, x in (hydra.sweeper.get("params") or {}).items()]
    overrides = OverridesParser.create(config_loader=loader).parse_overrides(listed + arguments)
    overrides = list({one.key_or_group: one for one in overrides}.values())  # the last one counts
    swept = {one.key_or_group for one in overrides if one.is_sweep_override()}
    resumes = _resumes(config, overrides)
    _refuse_shared_folders(resumes, swept)
    require("plugins.sweeps.jobs" not in swept, "plugins.sweeps.jobs", "a list", "one number")
    launchers.allow_requeues(config)

    sweep, callbacks = Sweep(command, Path(hydra.sweep.dir)), Callbacks(config)
    setup: dict[str, Any] = {
        "hydra_context": HydraContext(loader, callbacks),
        "task_function": sweep,
    }
    pool = Pool(sweep, config, setup["hydra_context"]) if _wants_pool(command, config) else None
    with sweep.supervised(), pool or nullcontext():
        callbacks.on_multirun_start(config=config, config_name=hydra.job.config_name)
        folders = Folders(command, config, swept)
        if hydra.sweeper["_target_"] == f"{Halving.__module__}.Halving":
            halving = Halving(hydra.sweeper.factor, hydra.sweeper.rungs)
            launcher = pool or Plugins.instance().instantiate_launcher(config=config, **setup)
            halving.run(overrides, folders, sweep, Dispatcher(launcher, folders, sweep).run)
        else:
            if "optuna" in hydra.sweeper["_target_"]:
                prepare_search(hydra.sweeper, sweep.folder, resumes="auto" in resumes)
            sweeper = Plugins.instance().instantiate_sweeper(config=config, **setup)
            inner: Any = getattr(sweeper, "sweeper", sweeper)  # a plugin's class wraps its own
            if pool:  # it checks a batch itself, and sooner
                inner.launcher, inner.validate_batch_is_legal = pool, lambda batch: None
            if "auto" in resumes and command.name == "train":
                inner.launcher = Dispatcher(inner.launcher, folders, sweep)
            sweeper.sweep(arguments=arguments)
        callbacks.on_multirun_end(config=config, config_name=hydra.job.config_name)


def _wants_pool(command: Command[Any], config: DictConfig) -> bool:
    """The pool stands in for Hydra's default launcher. Other commands may be timing something."""
    jobs = config.plugins.sweeps.jobs
    require(jobs is None or jobs >= 1, "plugins.sweeps.jobs", jobs, "at least 1")
    is_named = "hydra/launcher=basic" in config.hydra.overrides.hydra
    if command.name == "train" and launchers.launcher_is("BasicLauncher") and not is_named:
        # The pool would choose each job's GPUs over again.
        return bool(jobs != 1) and "CUDA_VISIBLE_DEVICES" not in config.hydra.job.env_set
    if jobs:
        no_effect("plugins.sweeps.jobs", "only train's default launcher reads it")
    return False


def _resumes(config: DictConfig, overrides: list[Override]) -> list[str]:
    """The values that `resume` takes, but for null."""
    values = [config.get("resume")]
    for one in (one for one in overrides if one.key_or_group == "resume"):
        if one.is_discrete_sweep():
            values = list(one.sweep_iterator())
    return [x.text if isinstance(x, QuotedString) else str(x) for x in values if x is not None]


def _refuse_shared_folders(resumes: list[str], swept: set[str]) -> None:
    places = [Path(run).expanduser().resolve() for run in resumes]
    for run, place in zip(resumes, places, strict=True):
        if run != "auto" and (swept - {"resume"} or places.count(place) > 1):
            raise UsageError(_ONE_FOLDER.format(run=run))


class Dispatcher:
    """A launcher, to the sweeper. It runs each job in that job's own folder."""

    def __init__(self, launcher: Any, folders: Folders, sweep: Sweep) -> None:
        self.launcher, self.folders, self.sweep = launcher, folders, sweep
        self._launched = 0

    def launch(self, job_overrides: Sequence[Sequence[str]], initial_job_idx: int) -> list[Any]:
        jobs = [self.folders.compose(overrides) for overrides in job_overrides]
        self.folders.place(jobs)
        return self.run(jobs)

    def run(self, jobs: list[Job]) -> list[Any]:
        """What each job returned. One that has already ended well isn't started again."""
        returns: dict[Path, Any] = {}
        for job in jobs:
            if (run := read_run(job.folder)) and run.ended_well:
                returns[job.folder] = done = JobReturn(job.overrides, status=JobStatus.COMPLETED)
                done.return_value = run.result.get("val_loss")
                self.sweep.settle(job.folder, "finished")
        if returns:
            log.info("%d of these %d jobs have finished before.", len(returns), len(jobs))
        if todo := [job for job in jobs if job.folder not in returns]:
            overrides = [[*job.overrides, self._subdir(job)] for job in todo]
            first, self._launched = self._launched, self._launched + len(todo)
            launched = self.launcher.launch(overrides, initial_job_idx=first)
            returns |= dict(zip((job.folder for job in todo), launched, strict=True))
        return [returns[job.folder] for job in jobs]

    def _subdir(self, job: Job) -> str:
        inside = job.folder.is_relative_to(self.folders.root)
        name = str(job.folder.relative_to(self.folders.root) if inside else job.folder)
        quoted = QuotedString(name.replace("${", r"\${"), Quote.single).with_quotes()
        return f"hydra.sweep.subdir={quoted}"
