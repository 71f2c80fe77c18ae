"""Successive halving: every setting runs a little, and only the better ones go on."""

import logging
import math
import shlex
import statistics
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
from hydra.core.override_parser.types import Override

from orthotrain import UsageError, holds_a_run, json_or_empty, read_run, require, write_json
from orthotrain_sweeps.comparison import tokenizers_differ, validated_on
from orthotrain_sweeps.folders import Folders, Job, Settings, completed_settings
from orthotrain_sweeps.jobs import AS_PLANNED, INTERRUPTED, OUT_OF_TIME, LedgerEntry, Sweep
from orthotrain_sweeps.records import RESULT

log = logging.getLogger("orthotrain.sweeps")

RUNGS = "rungs.json"  # in a job's folder: its validation figures at each step where it paused
MOST_RUNGS = 10

_UNDECIDED = (
    "Halving has stopped at rung {rung}, since a job that was cut short might have won it.\n"
    "To go on, run the sweep again with resume=auto hydra.sweep.dir={folder}"
)
_UNRANKED = (
    "Halving went on without the settings that failed, and one of those might have won.\n"
    "To try them again and rank them, run the sweep with resume=auto hydra.sweep.dir={folder}"
)

Candidate = list[Job]  # a point of the grid, with a job for each seed
Launch = Callable[[list[Job]], list[Any]]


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
        self, overrides: list[Override], folders: Folders, sweep: Sweep, launch: Launch
    ) -> None:
        (grid,) = BasicSweeper.split_arguments(overrides, None)
        jobs = [folders.compose(one) for one in grid]
        _refuse_unfit(jobs, sweep)
        folders.place(jobs)
        settings = {
            job.folder: completed
            for job in jobs
            if job.config and (completed := completed_settings(job.config, job.folder))
        }
        _refuse_other_data(settings.values())
        folder = shlex.quote(str(sweep.folder))
        refused = [job for job in jobs if job.folder not in settings]  # they record their errors
        if any(one.status not in AS_PLANNED for one in _run(refused, launch, sweep)):
            sweep.remark = _UNRANKED.format(folder=folder)
        by_overrides: dict[str, Candidate] = {}
        for job in (job for job in jobs if job.folder in settings):
            others = [one for one in job.overrides if not one.lstrip("+").startswith("seed=")]
            by_overrides.setdefault(repr(others), []).append(job)
        alive = list(by_overrides.values())

        for rung in range(self.rungs):
            if len(alive) < 2:
                break
            share = float(self.factor) ** (rung - self.rungs)
            steps = {path: _step_at(one, share) for path, one in settings.items()}
            due = [job for one in alive for job in one if not _at(job.folder, steps[job.folder])]
            pausing = [_resumed(job, f"trainer.pause_at={steps[job.folder]}") for job in due]
            if {one.status for one in _run(pausing, launch, sweep)} & {INTERRUPTED, OUT_OF_TIME}:
                sweep.remark = _UNDECIDED.format(rung=rung + 1, folder=folder)
                return
            runs = [run for job in jobs if (run := read_run(job.folder))]
            measure = "val_bits_per_byte" if tokenizers_differ(runs) else "val_loss"
            losses = [
                statistics.fmean(_loss(job, steps[job.folder], measure) for job in one)
                for one in alive
            ]
            if math.inf in losses:
                sweep.remark = _UNRANKED.format(folder=folder)
            alive = self._prune(alive, losses, sweep)
            log.info("After rung %d of %d, %d settings go on.", rung + 1, self.rungs, len(alive))
        _run([_resumed(job) for one in alive for job in one], launch, sweep)

    def _prune(self, alive: list[Candidate], losses: list[float], sweep: Sweep) -> list[Candidate]:
        """The candidates that go on. One whose loss isn't known can't lose."""
        ranked = sorted((x, index) for index, x in enumerate(losses) if math.isfinite(x))
        kept = ranked[: math.ceil(len(alive) / self.factor)]
        going_on = {index for _, index in kept} | {i for i, x in enumerate(losses) if math.isnan(x)}
        for index in set(range(len(alive))) - going_on:
            why, statuses = "Another of its seeds failed.", ["paused", "pruned"]
            if math.isfinite(losses[index]):
                why = f"Its rung's loss was {losses[index]:.4f}, and {kept[-1][0]:.4f} went on."
                statuses += ["interrupted", "killed"]  # past the rung, in an earlier sweep
            for job in alive[index]:
                _mark_as_pruned(job.folder, statuses, why, sweep)
        return [one for index, one in enumerate(alive) if index in going_on]


def _run(jobs: list[Job], launch: Launch, sweep: Sweep) -> list[LedgerEntry]:
    """How each job that was started ended. One that is killed gets a second attempt.

    A kill, as when the machine runs out of memory, says nothing of how well a job learns.
    """

    def attempt(jobs: list[Job]) -> dict[Path, LedgerEntry]:
        for returned in launch(jobs):
            _ = returned.return_value  # raises what the launcher caught
        last = sweep.last_attempts()
        return {job.folder: one for job in jobs if (one := last.get(job.folder.resolve()))}

    ends = attempt(jobs)
    killed = [job for job in jobs if job.folder in ends and ends[job.folder].was_killed]
    for job in killed:
        log.warning("Job %s was killed, and gets a second attempt.", job.folder.name)
    return list((ends | attempt(killed)).values())


def _refuse_unfit(jobs: list[Job], sweep: Sweep) -> None:
    if sweep.command.name != "train":
        raise UsageError(f"hydra/sweeper=halving pauses runs, and {sweep.command.name} has none.")
    for config in (job.config for job in jobs if job.config):
        if config.resume not in (None, "auto") or config.trainer.pause_at:
            raise UsageError(
                "hydra/sweeper=halving pauses and resumes its jobs itself.\nLeave trainer.pause_at "
                "and resume=RUN out. To start each job from a run, use branch_from."
            )
    has_runs = any(read_run(x.parent) and holds_a_run(x.parent) for x in sweep.folder.rglob(RESULT))
    if has_runs and any(job.config and not job.config.resume for job in jobs):
        raise UsageError(
            f"{sweep.folder} already holds runs.\nAdd resume=auto, or choose another "
            "hydra.sweep.dir."
        )


def _refuse_other_data(every: Iterable[Settings]) -> None:
    if len({repr(validated_on(settings)) for settings in every}) > 1:
        raise UsageError(
            "hydra/sweeper=halving ranks its jobs by validation loss, and these would validate on "
            "different data.\nGive them all one data.val_path, data.field and trainer.eval_tokens."
        )


def _step_at(settings: Settings, share: float) -> int:
    """The step at which a job has taken this share of its own steps."""
    trunk = settings["branch_from"]
    first = json_or_empty(Path(trunk, "checkpoint.json")).get("step", 0) if trunk else 0
    return int(first) + max(1, round(share * (settings["trainer.steps"] - first)))


def _resumed(job: Job, *overrides: str) -> Job:
    return replace(job, overrides=[*job.overrides, "resume=auto", *overrides])


def _at(folder: Path, step: int) -> dict[str, Any]:
    """The run's validation figures at this step, if it has ever paused or ended there."""
    rungs, run = json_or_empty(folder / RUNGS), read_run(folder)
    has_validated = run and (run.ended_well or run.status in ("paused", "pruned"))
    if run and has_validated and run.result["steps"] == step and str(step) not in rungs:
        rungs[str(step)] = {key: run.result.get(key) for key in ("val_loss", "val_bits_per_byte")}
        write_json(folder / RUNGS, rungs)
    return dict(rungs.get(str(step), {}))


def _loss(job: Job, step: int, measure: str) -> float:
    """Infinite for a job that failed, and NaN for one that passed the step without a pause."""
    if (loss := _at(job.folder, step).get(measure)) is not None:
        return float(loss)
    run = read_run(job.folder)
    if not run or not (run.ended_well or run.status == "paused"):
        return math.inf
    if run.result["steps"] >= step:
        return math.nan
    # It ended itself early, or else failed before it could leave its last pause.
    return float(run.result.get(measure) or math.inf) if run.ended_well else math.inf


def _mark_as_pruned(folder: Path, statuses: list[str], why: str, sweep: Sweep) -> None:
    """A run with any other status keeps it, so that no failure is hidden."""
    if not (run := read_run(folder)):
        return
    if run.ended_well:  # it went on when the grid was smaller
        sweep.settle(folder, "finished")
    elif run.status in statuses:
        write_json(folder / RESULT, run.result | {"status": "pruned", "error": why})
        sweep.settle(folder, "pruned")
