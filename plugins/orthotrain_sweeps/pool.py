"""The default launcher of `train`, which keeps each device full.

Processes only take a GPU in slices of time, so small jobs need streams of one process to run side
by side. One process can't queue kernels fast enough, so each GPU gets a few, with a few jobs each.
"""

import logging
import math
import os
import signal
import sys
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from multiprocessing.connection import wait
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from hydra.core.hydra_config import HydraConfig
from hydra.core.utils import JobReturn, run_job
from hydra.types import HydraContext
from omegaconf import DictConfig, open_dict

from orthotrain import (
    Config,
    Interrupted,
    RunFailed,
    UsageError,
    Worker,
    holds_a_run,
    json_or_empty,
    showing_progress,
)
from orthotrain_sweeps import needs, sharing
from orthotrain_sweeps.gpus import visible_gpus
from orthotrain_sweeps.jobs import LedgerEntry, Outcome, Sweep
from orthotrain_sweeps.records import CONFIG, RESULT
from orthotrain_sweeps.worker import JOBS_IN_A_LIFE, POLL_SECONDS, Order, ProcessSetup, serve

log = logging.getLogger("orthotrain.sweeps")

FEW_STREAMS, STREAMS = 4, 8  # the jobs that a GPU's process is worth starting for, and runs at most
GPU_PROCESSES, CPU_PROCESSES = 4, 8  # the most for one device
MEMORY_SHARE = 0.8  # of a device's, which the jobs' estimates may add up to
EXIT_SECONDS = 10

Place = tuple[int, ...]  # the indices of some visible GPUs, or CPU
CPU: Place = (-1,)


@dataclass(eq=False)
class Task:
    """A job, from its place in the queue to its end."""

    number: int
    overrides: Sequence[str]
    config: Config | None = None  # None until it has a folder
    is_alone: bool = False  # on its second attempt
    has_begun: bool = False  # to take steps
    had_company: bool = False  # other jobs or their processes were on its device
    may_resume: bool = False  # the run in its folder is its own
    directory: str = ""
    environment: dict[str, str] = field(default_factory=dict)
    composed: DictConfig = field(init=False)
    entry: LedgerEntry = field(init=False)
    returned: JobReturn = field(init=False)

    @property
    def bytes(self) -> float:
        return math.inf if self.is_alone or not self.config else needs.memory_bytes(self.config)

    @property
    def last_step(self) -> int:
        """Under `init_from`, only the run's own config has its length."""
        assert self.config
        stored = json_or_empty(self.entry.run_folder / CONFIG) if self.config.init_from else {}
        trainer = self.config.trainer
        return trainer.pause_at or stored.get("trainer", {}).get("steps") or trainer.steps

    @property
    def can_share_a_process(self) -> bool:
        return bool(self.config and needs.can_share_a_process(self.config)) and not self.is_alone


@dataclass(eq=False)
class Process:
    worker: Worker
    setup: ProcessSetup
    place: Place
    jobs_left: int  # that it may still be given
    tasks: dict[int, Task] = field(default_factory=dict)
    orders: list[Order | None] = field(default_factory=list)  # for its next exchange


class Pool:
    """A launcher, to the sweeper. Its processes stay warm from one batch of jobs to the next."""

    def __init__(self, sweep: Sweep, config: DictConfig, context: HydraContext) -> None:
        self.sweep, self.config, self.context = sweep, config, context
        self.most_jobs: int | None = config.plugins.sweeps.jobs
        self._processes: list[Process] = []
        self._leaving: list[Worker] = []
        self._queue = deque[Task]()
        self._last: Task | None = None  # that was started
        self._refusal: Exception | None = None  # of a job that Hydra couldn't set up
        self._batch: list[Task] = []
        self._names: dict[int, str] = {}  # a job goes by its folder, and not by Hydra's number
        self._is_stopping = False

    def __enter__(self) -> "Pool":
        return self

    def __exit__(self, *error: object) -> None:
        for process in self._processes:
            process.worker.process.kill()
        for worker in self._leaving:
            worker.close(0 if error[0] else EXIT_SECONDS)
        for process in self._processes:
            process.worker.close()

    def launch(self, job_overrides: Sequence[Sequence[str]], initial_job_idx: int) -> list[Any]:
        tasks = [Task(*one) for one in enumerate(job_overrides, start=initial_job_idx)]
        # A bad value is refused before any job starts. Composing every job would take seconds.
        untried = {one for task in tasks for one in task.overrides}
        while untried:
            self._raise_if_stopped()
            task = max(tasks, key=lambda task: len(untried.intersection(task.overrides)))
            self._compose(task)
            untried.difference_update(task.overrides)
        self._queue += tasks
        self._batch = tasks
        with showing_progress(seconds_between_lines=10) as show:
            shown_at = 0.0
            while self._running() or (self._queue and not self.sweep.stop.exists()):
                has_started = not self._pass_on_a_stop() and self._start_next()
                self._listen(0 if has_started else POLL_SECONDS)
                if time.monotonic() > shown_at + 0.5:
                    self._show(show, len(tasks))
                    shown_at = time.monotonic()
        self._raise_if_stopped()
        if self._refusal:
            raise self._refusal
        return [task.returned for task in tasks]

    # Starting jobs.

    def _start_next(self) -> bool:
        """Start the first job of the queue, if there is room for it."""
        if not self._queue or len(self._running()) >= (self.most_jobs or math.inf):
            return False
        task = self._queue[0]
        if task.config is None:
            # Its size is known only once it has a folder, so wait for room for one like the last.
            if self._last and self._place_for(self._last) is None:
                return False
            try:
                self._compose(task)
                error_of_job = self._prepare(task)
            except Exception as error:  # the running jobs finish first
                self._refusal = error
                self._queue = deque(one for one in self._queue if one.config)
                return False
            if error_of_job:
                self._end(self._queue.popleft(), error_of_job)
                return True
        if (place := self._place_for(task)) is None:
            return False
        self._last = self._queue.popleft()
        beside = [task, *self._running(place)]
        sharing.marker(self.sweep.ledger, task.entry.run_folder).unlink(missing_ok=True)
        sharing.mark(self.sweep.ledger, [one.entry.run_folder for one in beside])
        for one in beside:
            one.had_company |= len(beside) > 1
        process = self._hand_over(task, place)
        process.jobs_left -= 1
        process.tasks[task.number] = task
        return True

    def _compose(self, task: Task) -> None:
        if not hasattr(task, "composed"):
            loader = self.context.config_loader
            task.composed = loader.load_sweep_config(self.config, list(task.overrides))
            with open_dict(task.composed):
                task.composed.hydra.job.id = task.composed.hydra.job.num = task.number

    def _prepare(self, task: Task) -> UsageError | None:
        """Have Hydra make the job's folder, and note the directory and variables that it sets."""

        def begin(task_config: DictConfig) -> UsageError | None:
            task.entry = self.sweep.current_job()
            self._names[task.number] = os.path.relpath(task.entry.folder, self.sweep.folder)
            task.directory, task.environment = str(Path.cwd()), dict(os.environ)
            try:
                task.config = self.sweep.begin(task.entry, task_config)
            except UsageError as error:
                return error
            task.may_resume = bool(task.config.resume) or not holds_a_run(task.entry.run_folder)
            return None

        on_start = self.context.callbacks.on_job_start
        callbacks: Any = SimpleNamespace(on_job_start=on_start, on_job_end=lambda **_: None)
        context = HydraContext(self.context.config_loader, callbacks)
        keys = "hydra.sweep.dir", "hydra.sweep.subdir"
        task.returned = run_job(begin, task.composed, *keys, context, configure_logging=False)
        error: UsageError | None = task.returned.return_value
        return error

    def _place_for(self, task: Task) -> Place | None:
        """The devices that have the fewest jobs, if they have room."""
        assert task.config
        trainer, count = task.config.trainer, len(visible_gpus())
        if trainer.device == "cpu" or not count:
            place = CPU
        elif ":" in trainer.device:
            first = int(trainer.device.partition(":")[2])
            place = tuple(range(count)[first : first + trainer.processes]) or CPU
        else:
            by_load = sorted(range(count), key=lambda x: self._load((x,)))
            place = tuple(sorted(by_load[: trainer.processes]))
        beside = self._running(place)
        if not beside:
            return place
        if task.bytes + self._load(place) > MEMORY_SHARE * _memory_bytes(place):
            return None
        processes = sum(1 / self._jobs_per_process(one, place) for one in [task, *beside])
        return place if processes <= self._most_processes(place) + 1e-6 else None

    def _load(self, place: Place) -> float:
        return sum(task.bytes for task in self._running(place))

    def _jobs_per_process(self, task: Task, place: Place) -> int:
        """How many jobs may run at a time in the task's process."""
        if not task.can_share_a_process:
            return 1
        asked = math.ceil((self.most_jobs or 1) / self._most_processes(place))
        return min(JOBS_IN_A_LIFE, asked if place == CPU else max(asked, STREAMS))

    def _most_processes(self, place: Place) -> int:
        """On a CPU, a job has as many threads as it would alone, or it might round otherwise."""
        cores = len(os.sched_getaffinity(0))
        if place == CPU:
            each = torch.get_num_threads() if "OMP_NUM_THREADS" in os.environ else cores
            return min(CPU_PROCESSES, max(1, cores // each))
        return min(GPU_PROCESSES, max(2, cores // (2 * len(visible_gpus()))))

    def _hand_over(self, task: Task, place: Place) -> Process:
        """Give the job to a warm process, or else to a new one."""
        assert task.config
        order = Order(task.number, task.config, Path(task.entry.folder))
        at_a_time, device = self._jobs_per_process(task, place), task.config.trainer.device
        variables = {sharing.LEDGER: str(self.sweep.ledger), "TERM": "dumb"}  # so ranks draw no bar
        if place != CPU and ":" not in device:
            variables["CUDA_VISIBLE_DEVICES"] = ",".join(visible_gpus()[x] for x in place)
        setup = ProcessSetup(
            self.sweep.command.run_job,
            task.directory,
            task.environment | variables,
            task.config.data.cache_dir,
            gpu=None if place == CPU else place[0] if ":" in device else 0,
            takes_turns=at_a_time > 1,
            is_quiet=sys.stderr.isatty() and sys.stdout.isatty(),
        )
        near = [one for one in self._processes if set(one.place) & set(place)]
        task.had_company |= bool(near) and not task.is_alone  # idle processes hold memory too
        warm = [x for x in near if task.can_share_a_process and x.setup == setup and x.jobs_left]
        # Processes start side by side, so all that the batch will need are started first.
        share = len(self._batch) / (1 if place == CPU else FEW_STREAMS * len(visible_gpus()))
        wanted = min(self._most_processes(place), share)
        best = min(warm, key=lambda one: len(one.tasks), default=None)
        if best and len(best.tasks) < (at_a_time if len(near) >= wanted else 1):
            best.orders.append(order)
            return best
        for idle in (one for one in near if not one.tasks):
            self._dismiss(idle)
        function = partial(serve, setup, order)
        worker = Worker("The job's process", function, environment=setup.environment)
        process = Process(worker, setup, place, JOBS_IN_A_LIFE if task.can_share_a_process else 1)
        self._processes.append(process)
        return process

    # Following them.

    def _running(self, place: Place | None = None) -> list[Task]:
        near = [x for x in self._processes if place is None or set(x.place) & set(place)]
        return [task for process in near for task in process.tasks.values()]

    def _listen(self, seconds: float) -> None:
        ready = wait([process.worker.pipe for process in self._processes], seconds)
        for process in [one for one in self._processes if one.worker.pipe in ready]:
            try:
                news = process.worker.receive()
            except (RunFailed, UsageError, Interrupted) as error:
                self._on_death(process, error)
                continue
            for number, kind, content in news:
                if kind in ("stdout", "stderr"):
                    label = f"[{self._names[number]}] " if number in self._names else ""
                    print(label + content, file=getattr(sys, kind), flush=True)
                elif kind == "begun":
                    process.tasks[number].has_begun = True
                else:
                    process.jobs_left *= not isinstance(content, BaseException)
                    self._end_or_retry(
                        process.tasks.pop(number), content, is_mishap=kind == "mishap"
                    )
            if process.tasks or process.jobs_left:
                process.worker.send(process.orders)
                process.orders = []
            else:
                self._dismiss(process)

    def _dismiss(self, process: Process) -> None:
        """It ends by itself, since a job's own code may have threads to finish."""
        self._processes.remove(process)
        process.worker.send([None])
        self._leaving = [one for one in self._leaving if one.process.is_alive()] + [process.worker]

    def _on_death(self, process: Process, error: BaseException) -> None:
        """The kernel kills a process when memory runs out, which other jobs may have taken."""
        self._processes.remove(process)
        process.worker.close()
        is_mishap = process.setup.takes_turns or getattr(error, "code", 0) == -signal.SIGKILL
        if self.sweep.stop.exists():
            error = Interrupted("Stopped before anything more was saved.", signal.SIGTERM)
        for task in process.tasks.values():
            self._end_or_retry(task, error, is_mishap=is_mishap)

    def _end_or_retry(self, task: Task, outcome: Outcome, *, is_mishap: bool) -> None:
        """End the job, or else queue it to go on alone from its last checkpoint."""
        if is_mishap and task.had_company and task.may_resume and not self.sweep.stop.exists():
            assert task.config
            name = self._names[task.number]
            log.warning("Job %s failed beside other jobs, and will go on alone.", name)
            task.config.resume = task.config.resume or "auto"
            task.is_alone, task.had_company = True, False
            self._queue.append(task)
        else:
            self._end(task, outcome)

    def _end(self, task: Task, outcome: Outcome) -> None:
        HydraConfig.instance().set_config(task.composed)
        try:
            assert task.returned.cfg is not None
            loss = self.sweep.end(task.entry, task.returned.cfg, outcome)
            task.returned.return_value = loss
            self.context.callbacks.on_job_end(config=task.composed, job_return=task.returned)
        finally:
            HydraConfig.instance().set_config(self.config)
        figure = f", with a validation loss of {loss:.4f}" if loss not in (None, math.inf) else ""
        own = [
            one
            for one in task.overrides
            if not one.startswith("hydra.") and not all(one in x.overrides for x in self._batch)
        ]
        name, status = self._names[task.number], task.entry.status
        log.info("Job %s %s%s. %s", name, status, figure, " ".join(own))

    def _show(self, show: Callable[[str, int, int], None], total: int) -> None:
        running = self._running()
        ended = total - len(running) - len(self._queue)
        steps = [json_or_empty(task.entry.run_folder / RESULT).get("steps", 0) for task in running]
        goals = [task.last_step for task in running]
        done = ended + sum(min(1, step / goal) for step, goal in zip(steps, goals, strict=True))
        state = f"{ended} of {total} jobs have ended, and {len(running)} running"
        state += f" are at step {sum(steps):,} of {sum(goals):,}"
        show(state, int(1000 * done), 1000 * total)

    # Stopping them.

    def _pass_on_a_stop(self) -> bool:
        if not self.sweep.stop.exists():
            return False
        for process in self._processes:
            # A thread hears of a signal only once it trains, and until then it has nothing to save.
            if process.setup.takes_turns and not any(x.has_begun for x in process.tasks.values()):
                process.worker.process.kill()
            elif not self._is_stopping:
                process.worker.process.terminate()
        self._is_stopping = True
        return True

    def _raise_if_stopped(self) -> None:
        if self.sweep.stop.exists():
            for task in (task for task in self._queue if task.config):
                self._end(task, Interrupted("It was waiting for room.", signal.SIGTERM))
            raise Interrupted("The sweep was stopped.", signal.SIGTERM)


def _memory_bytes(place: Place) -> int:
    if place == CPU:
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return int(torch.cuda.get_device_properties(place[0]).total_memory)
