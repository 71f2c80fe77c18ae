"""Successive halving: every setting runs a little, and only the better ones go on."""

import logging
import math
import statistics
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
from hydra.core.override_parser.types import Override

from orthotrain import UsageError, read_run, require
from orthotrain_sweeps.folders import RESULT, Folders, Job, holds_a_run, read_record, write_record
from orthotrain_sweeps.jobs import Sweep

log = logging.getLogger("orthotrain.sweeps")

RUNGS = "rungs.json"  # in a job's folder: its validation figures at each step where it paused
MOST_RUNGS = 10

Setting = list[Job]  # one for each seed


@dataclass(frozen=True)
class Halving:
    factor: float
    rungs: int

    def __post_init__(self) -> None:
        fits = type(self.factor) in (int, float) and 1 < self.factor <= 100
        require(fits, "hydra.sweeper.factor", self.factor, "above 1, and at most 100")
        fits = type(self.rungs) is int and 1 <= self.rungs <= MOST_RUNGS
        require(fits, "hydra.sweeper.rungs", self.rungs, f"a whole number from 1 to {MOST_RUNGS}")

    def run(
        self,
        overrides: list[Override],
        folders: Folders,
        sweep: Sweep,
        launch: Callable[[list[Job]], list[Any]],
    ) -> None:
        def run_all(jobs: list[Job]) -> None:
            for returned in launch(jobs):
                _ = returned.return_value  # raises what the launcher caught

        (grid,) = BasicSweeper.split_arguments(overrides, None)
        jobs = [folders.compose(one) for one in grid]
        _refuse_unfit(jobs, sweep)
        folders.place(jobs)
        run_all([job for job in jobs if not job.config])  # so that their errors are recorded
        by_setting: dict[str, Setting] = {}
        for job in (job for job in jobs if job.config):
            others = [one for one in job.overrides if not one.lstrip("+").startswith("seed=")]
            by_setting.setdefault(repr(others), []).append(job)
        alive = list(by_setting.values())
        tokenizers = {job.config.data.tokenizer for job in jobs if job.config}
        measure = "val_loss" if len(tokenizers) == 1 else "val_bits_per_byte"

        for rung in range(self.rungs):
            if len(alive) < 2:
                break
            share = float(self.factor) ** (rung - self.rungs)
            steps = {job.folder: _step_at(job, share) for setting in alive for job in setting}
            due = [job for one in alive for job in one if not _at(job.folder, steps[job.folder])]
            run_all([_resumed(job, f"trainer.pause_at={steps[job.folder]}") for job in due])
            losses = [[_loss(job, steps[job.folder], measure) for job in one] for one in alive]
            alive = self._prune(alive, [statistics.fmean(x) for x in losses], sweep)
            log.info("After rung %d of %d, %d settings go on.", rung + 1, self.rungs, len(alive))
        run_all([_resumed(job) for setting in alive for job in setting])

    def _prune(self, settings: list[Setting], losses: list[float], sweep: Sweep) -> list[Setting]:
        """The settings that go on. One whose loss isn't known can't lose."""
        ranked = sorted((x, index) for index, x in enumerate(losses) if math.isfinite(x))
        kept = ranked[: math.ceil(len(settings) / self.factor)]
        going_on = {index for _, index in kept} | {i for i, x in enumerate(losses) if math.isnan(x)}
        for index in set(range(len(settings))) - going_on:
            why, statuses = "Another of its seeds failed.", ["paused", "pruned"]
            if math.isfinite(losses[index]):
                why = f"Its rung's loss was {losses[index]:.4f}, and {kept[-1][0]:.4f} went on."
                statuses += ["interrupted", "killed"]  # past the rung, in an earlier sweep
            for job in settings[index]:
                _mark_as_pruned(job.folder, statuses, why, sweep)
        return [setting for index, setting in enumerate(settings) if index in going_on]


def _refuse_unfit(jobs: list[Job], sweep: Sweep) -> None:
    if sweep.command.name != "train":
        raise UsageError(f"hydra/sweeper=halving pauses runs, and {sweep.command.name} has none.")
    for config in (job.config for job in jobs if job.config):
        if config.resume not in (None, "auto") or config.trainer.pause_at:
            raise UsageError(
                "hydra/sweeper=halving pauses and resumes its jobs itself.\nLeave trainer.pause_at "
                "and resume=RUN out. To start each job from a run, use branch_from."
            )
    has_runs = any(holds_a_run(path.parent) for path in sweep.folder.rglob(RESULT))
    if has_runs and any(job.config and not job.config.resume for job in jobs):
        raise UsageError(
            f"{sweep.folder} already holds runs.\nAdd resume=auto, or choose another "
            "hydra.sweep.dir."
        )


def _step_at(job: Job, share: float) -> int:
    """The step at which the job has taken this share of its own steps."""
    assert job.config
    trunk = job.config.branch_from
    first = read_record(Path(trunk, "checkpoint.json")).get("step", 0) if trunk else 0
    return int(first) + max(1, round(share * (job.config.trainer.steps - first)))


def _resumed(job: Job, *overrides: str) -> Job:
    return replace(job, overrides=[*job.overrides, "resume=auto", *overrides])


def _at(folder: Path, step: int) -> dict[str, Any]:
    """The run's validation figures at this step, if it has ever paused or ended there."""
    rungs, run = read_record(folder / RUNGS), read_run(folder)
    has_validated = run and (run.ended_well or run.status in ("paused", "pruned"))
    if run and has_validated and run.result["steps"] == step and str(step) not in rungs:
        rungs[str(step)] = {key: run.result.get(key) for key in ("val_loss", "val_bits_per_byte")}
        write_record(folder / RUNGS, rungs)
    return dict(rungs.get(str(step), {}))


def _loss(job: Job, step: int, measure: str) -> float:
    """Infinite for a job that failed, and NaN for one that passed the step without a pause."""
    if (loss := _at(job.folder, step).get(measure)) is not None:
        return float(loss)
    run = read_run(job.folder)
    if run and run.status == "stopped" and run.result["steps"] < step:  # it ended itself
        return float(run.result.get(measure) or math.inf)
    return math.nan if run and (run.ended_well or run.status == "paused") else math.inf


def _mark_as_pruned(folder: Path, statuses: list[str], why: str, sweep: Sweep) -> None:
    """A run with any other status keeps it, so that no failure is hidden."""
    if not (run := read_run(folder)):
        return
    if run.ended_well:  # it went on when the grid was smaller
        sweep.settle(folder, "finished")
    elif run.status in statuses:
        write_record(folder / RESULT, run.result | {"status": "pruned", "error": why})
        sweep.settle(folder, "pruned")
