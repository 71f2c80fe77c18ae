"""Runs the jobs of a sweep so that none can disturb, stop or hide another, under any launcher."""

import logging
import math
import os
import shlex
import shutil
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig
from omegaconf.errors import OmegaConfBaseException

from orthotrain import (
    Command,
    Config,
    Declined,
    Interrupted,
    RunFailed,
    UsageError,
    deferring_signals,
    json_or_empty,
    read_run,
    run_apart,
    write_json,
)
from orthotrain_sweeps import launchers, sharing
from orthotrain_sweeps.folders import record_job
from orthotrain_sweeps.gpus import claimed_gpus

log = logging.getLogger("orthotrain.sweeps")

SAVE_SECONDS = 120  # how long a stopped sweep waits for its jobs to save
POLL_SECONDS = 0.2
IDLE_ATTEMPTS = 4  # so many in a row may reach the time limit with no step gained
AS_PLANNED = "finished", "paused", "pruned"
INTERRUPTED, OUT_OF_TIME = "interrupted", "reached its time limit"

Outcome = float | BaseException | None  # a job's objective, or why it has none


@dataclass
class LedgerEntry:
    """A job's file in the ledger."""

    number: int
    folder: str
    overrides: str
    status: str = ""
    error: str = ""
    is_mistake: bool = False  # the error is the user's
    was_killed: bool = False  # a signal ended its process before it could save
    resumed_folder: str = ""
    gpus: list[str] = field(default_factory=list)
    steps_at_limits: list[int] = field(default_factory=list)  # at each time limit that it reached

    @property
    def run_folder(self) -> Path:
        return Path(self.resumed_folder or self.folder)


class Sweep:
    """Hydra calls this for each job, perhaps on another machine, so jobs report through files.

    A job that fails returns an infinite objective. Raising would stop the basic sweeper's later
    batches and Optuna's later trials.
    """

    def __init__(self, command: Command[Any], folder: Path) -> None:
        self.command, self.folder = command, folder
        # The ledger has a file with each job's status, the locks on GPUs, and the request to stop.
        self.ledger = folder / f".jobs-{os.urandom(4).hex()}"
        self.stop = self.ledger / "stop"
        self.supervisor = os.getpid()
        self.remark = ""  # the sweeper's, for the end of the summary
        self._settled: dict[Path, str] = {}

    def settle(self, folder: Path, status: str) -> None:
        """Count a job whose status is known without running it."""
        self._settled[folder.resolve()] = status

    def last_attempts(self) -> dict[Path, LedgerEntry]:
        """Each job by its resolved folder. Halving starts a job several times."""
        return {Path(job.folder).resolve(): job for job in self._jobs()}

    @contextmanager
    def supervised(self) -> Iterator[None]:
        """Surrounds the whole sweep, and raises at its end unless every job finished."""
        launchers.refuse_several_tasks()
        try:
            self.ledger.mkdir(parents=True)
        except OSError as error:
            raise UsageError(f"The sweep's folder can't be made: {error}.") from error
        lost = ""
        try:
            with (
                deferring_signals(self.stop.touch) as request,
                launchers.hiding_ctrl_c_from_submitit(),
            ):
                try:
                    yield
                except (Exception, Interrupted) as error:
                    if not (request.signal or launchers.is_from_submitit(error)):
                        raise
                    lost = f"\n\nSubmitit lost a job, and others may still be running.\n{error}"
            latest = self.last_attempts()
            latest |= {
                x: LedgerEntry(-1, str(x), "", status) for x, status in self._settled.items()
            }
            jobs = list(latest.values())
        finally:
            if not launchers.launcher_is("submitit"):  # its jobs may still start or report
                shutil.rmtree(self.ledger, ignore_errors=True)
            with suppress(OSError):
                self.folder.rmdir()  # if no job started
        summary = self._summary(jobs)
        if request.signal:
            advice = "To go on, run it again"
            if not any(job.resumed_folder for job in jobs):
                advice += f" with resume=auto hydra.sweep.dir={shlex.quote(str(self.folder))}"
            raise Interrupted(f"{summary}\n\nThe sweep was stopped. {advice}", request.signal)
        if lost:
            raise RunFailed(summary + lost)
        if any(job.status not in AS_PLANNED for job in jobs):
            raise (UsageError if all(job.is_mistake for job in jobs) else RunFailed)(summary)
        log.info("%s", summary)

    def __call__(self, task_config: DictConfig) -> float | None:
        """Run a job in a process of its own, for one of Hydra's launchers."""
        job = self.current_job()
        self._raise_if_stopped()
        try:
            with launchers.watching_time_limit() as time_is_up:
                config = self.begin(job, task_config)
                with claimed_gpus(config.trainer, self.ledger) as environment:
                    self._note_sharing(job, environment)
                    task = partial(self.command.run_job, config, Path(job.folder))
                    (objective,) = run_apart(
                        {f"Job {job.number}": task},
                        environment=environment | {sharing.LEDGER: str(self.ledger)},
                        should_stop=lambda: time_is_up() or self._is_stopped(),
                    )
        except Interrupted as error:
            run = read_run(job.run_folder)
            job.steps_at_limits += [run.result.get("steps", 0) if run else 0] * time_is_up()
            gains = [0, *job.steps_at_limits][-IDLE_ATTEMPTS - 1 :]
            is_stuck = len(gains) > IDLE_ATTEMPTS and gains[0] == gains[-1]
            self._record_status(job, OUT_OF_TIME if time_is_up() else INTERRUPTED, error)
            if launchers.launcher_is("submitit") and not (time_is_up() or self.stop.exists()):
                time.sleep(2)  # the supervisor sees a signal only at submitit's next poll, in 1 s
            self._raise_if_stopped()  # or the launcher would make the next job's folder
            if not is_stuck and (time_is_up() or launchers.is_preemption(error.signal)):
                launchers.requeue()
            return math.inf
        except (UsageError, RunFailed) as error:
            return self.end(job, task_config, error)
        return self.end(job, task_config, objective)

    def current_job(self) -> LedgerEntry:
        """The job that Hydra is starting."""
        hydra: Any = HydraConfig.get()
        if earlier := json_or_empty(self.ledger / f"{hydra.job.num}.json"):  # it was requeued
            return LedgerEntry(**earlier)
        return LedgerEntry(hydra.job.num, hydra.runtime.output_dir, " ".join(hydra.overrides.task))

    def begin(self, job: LedgerEntry, task_config: DictConfig) -> Config:
        is_requeued = bool(job.status)
        self._record_status(job, "running")
        try:
            config: Config = self.command.configure(task_config)
        except OmegaConfBaseException as error:
            raise UsageError(error) from error
        config.resume = config.resume or ("auto" if is_requeued else None)
        job.resumed_folder = str(self.command.existing_folder(config) or "")
        if self.command.name == "train" and not job.resumed_folder:
            record_job(job.run_folder, config, HydraConfig.get().overrides.task)
        return config

    def end(self, job: LedgerEntry, task_config: DictConfig, outcome: Outcome) -> float | None:
        """Record how the job ended, and return its objective."""
        if not isinstance(outcome, BaseException):
            run = read_run(job.run_folder)
            self._record_status(job, "paused" if run and run.status == "paused" else "finished")
            return outcome
        self.command.record_failure(Path(job.folder), task_config, outcome)
        status = "declined" if isinstance(outcome, Declined) else "failed"
        is_stop = isinstance(outcome, Interrupted)
        self._record_status(job, INTERRUPTED if is_stop else status, outcome)
        return math.inf

    def _note_sharing(self, job: LedgerEntry, environment: dict[str, str]) -> None:
        if launchers.launcher_is("SlurmLauncher"):  # which gives each job what it asked for
            return
        job.gpus = environment.get("CUDA_VISIBLE_DEVICES", "").split(",")
        self._record_status(job, "running")
        beside = [x for x in self._jobs() if x.status == "running" and {*x.gpus} & {*job.gpus}]
        sharing.mark(self.ledger, [one.run_folder for one in beside])

    def _summary(self, jobs: list[LedgerEntry]) -> str:
        statuses = [job.status for job in jobs]
        folders = dict.fromkeys(job.resumed_folder or str(self.folder) for job in jobs)
        summary = f"{statuses.count('finished')} of {len(jobs)} jobs finished"
        summary += "".join(f", {statuses.count(x)} {x}" for x in AS_PLANNED[1:] if x in statuses)
        summary += f", in {', '.join(folders) or self.folder}"
        for job in (job for job in jobs if job.status not in AS_PLANNED):
            name = os.path.relpath(job.folder, self.folder)
            summary += f"\n\nJob {name} {job.status}: {job.overrides}"
            summary += f"\n{job.error}" if job.error else ""
        return f"{summary}\n\n{self.remark}" if self.remark else summary

    def _record_status(
        self, job: LedgerEntry, status: str, error: BaseException | None = None
    ) -> None:
        job.status, job.error = status, str(error or "")
        job.is_mistake = isinstance(error, UsageError)
        job.was_killed = getattr(error, "code", 0) < 0
        if not self.ledger.is_dir():
            raise RunFailed(
                f"{self.folder} was moved or deleted while the sweep was running in it."
            )
        write_json(self.ledger / f"{job.number}.json", asdict(job))

    def _jobs(self) -> list[LedgerEntry]:
        jobs = [LedgerEntry(**json_or_empty(path)) for path in self.ledger.glob("*.json")]
        return sorted(jobs, key=lambda job: job.number)

    def _is_stopped(self) -> bool:
        return self.stop.exists() or launchers.is_orphan(self.supervisor)

    def _raise_if_stopped(self) -> None:
        if launchers.is_orphan(self.supervisor):
            os._exit(1)  # joblib would catch an exception, and take the next job
        if not self.stop.exists():
            return
        if launchers.launcher_is("submitit"):  # it treats KeyboardInterrupt as a crash
            raise RunFailed("The sweep was stopped.")
        # Joblib kills its other jobs when one raises, so let them save first.
        deadline = time.monotonic() + SAVE_SECONDS
        while time.monotonic() < deadline and any(j.status == "running" for j in self._jobs()):
            time.sleep(POLL_SECONDS)
        raise Interrupted("The sweep was stopped.", signal.SIGTERM)
