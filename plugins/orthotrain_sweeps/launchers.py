"""What a sweep has to know about the launcher that Hydra is using."""

import os
import signal
import subprocess
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig

from orthotrain import UsageError

MOST_REQUEUES = 100_000


def launcher_is(name: str) -> bool:
    """Whether `name` is part of the dotted path of the launcher's class."""
    return name in HydraConfig.get().launcher["_target_"]


def refuse_several_tasks() -> None:
    launcher = HydraConfig.get().launcher
    for key in "tasks_per_node", "nodes":
        if launcher_is("submitit") and (count := launcher.get(key) or 1) > 1:
            raise UsageError(
                f"hydra.launcher.{key}={count} would run each job {count} times in one folder.\n"
                "Leave it at 1. For several GPUs, set trainer.processes and "
                "hydra.launcher.gpus_per_node."
            )


def allow_requeues(sweep: DictConfig) -> None:
    """Submitit's default gives a Slurm job no second attempt. Ours gives it all that it needs."""
    hydra, key = sweep.hydra, "hydra.launcher.max_num_timeout="
    is_named = any(one.lstrip("+").startswith(key) for one in hydra.overrides.hydra)
    if hydra.launcher.get("max_num_timeout") == 0 and not is_named:
        hydra.launcher.max_num_timeout = MOST_REQUEUES


def hiding_ctrl_c_from_submitit() -> AbstractContextManager[None]:
    """On Ctrl-C, submitit's local controller would kill its job a second later, saved or not."""
    return _hiding_from_children(signal.SIGINT) if launcher_is("submitit") else nullcontext()


def is_orphan(supervisor: int) -> bool:
    """Whether this is a joblib worker whose sweep has died. Submitit's are meant to outlive it."""
    return launcher_is("joblib") and supervisor not in (os.getpid(), os.getppid())


@contextmanager
def watching_time_limit() -> Iterator[Callable[[], bool]]:
    """Yield a function that says whether submitit's time-limit signal has arrived.

    The signal is kept from any new process, and from submitit's own handler, which would exit
    before the job had saved.
    """
    arrived = threading.Event()
    with ExitStack() as stack:
        if launcher_is("submitit"):
            number = _time_limit_signal()
            stack.callback(signal.signal, number, signal.signal(number, lambda *_: arrived.set()))
            stack.enter_context(_hiding_from_children(number))
        yield arrived.is_set


def is_preemption(number: int) -> bool:
    """Whether a signal means that the job is to go on later. scancel sends SIGTERM too."""
    if number != signal.SIGTERM or not launcher_is("submitit"):
        return False
    if not (job := os.environ.get("SLURM_JOB_ID")):
        return True
    command = "sacct", "--noheader", "--allocations", "--format=State", f"--jobs={job}"
    try:
        return b"CANCELLED" not in subprocess.run(command, capture_output=True, timeout=10).stdout
    except (OSError, subprocess.TimeoutExpired):
        return True


def requeue() -> None:
    """Have submitit requeue the job. This returns only if the job has no attempts left."""
    try:
        signal.raise_signal(_time_limit_signal())
    except RuntimeError as error:
        if not is_from_submitit(error):
            raise


def is_from_submitit(error: BaseException) -> bool:
    return type(error).__module__.startswith("submitit.")  # which may not be installed


def _time_limit_signal() -> int:
    return signal.Signals["SIG" + os.environ.get("SUBMITIT_PREEMPT_SIGNAL", "USR2")]


@contextmanager
def _hiding_from_children(number: int) -> Iterator[None]:
    """Processes started meanwhile inherit the signal as blocked. This one still handles it."""
    done = threading.Event()
    # The signal is about to be blocked in this thread, so another must exist to receive it.
    threading.Thread(target=done.wait, daemon=True).start()
    previous = signal.pthread_sigmask(signal.SIG_BLOCK, {number})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous)
        done.set()
