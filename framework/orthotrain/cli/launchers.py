"""What a sweep has to know about the launcher that Hydra is using."""

import os
import signal
import subprocess
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

from hydra.core.hydra_config import HydraConfig

from orthotrain.distributed.world import launched_rank
from orthotrain.errors import UsageError
from orthotrain.signals import hiding_from_children, recording_signal

# Each launcher, with the variables that hold a task's number and the count of its tasks.
_TASK_VARIABLES = (
    ("srun", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
    ("mpirun", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
)


def launcher_is(name: str) -> bool:
    """Whether `name` is part of the dotted path of the launcher's class."""
    return name in HydraConfig.get().launcher["_target_"]


def refuse_copies() -> None:
    """srun and mpirun start a command several times, and each copy would do all of the work."""
    if launched_rank() is not None:  # torchrun has made ranks of them
        return
    for launcher, number, count in _TASK_VARIABLES:
        task, tasks = os.environ.get(number), os.environ.get(count, "1")
        if task is not None and (task, tasks) != ("0", "1"):
            raise UsageError(
                f"{launcher} has started this command as one of several tasks, and each would do "
                "the whole job.\nStart one task with trainer.processes=N, or one torchrun on each "
                f"machine. If the tasks are meant to be separate jobs, unset {number} in them."
            )


def refuse_several_tasks() -> None:
    launcher = HydraConfig.get().launcher
    for key in "tasks_per_node", "nodes":
        if launcher_is("submitit") and (count := launcher.get(key) or 1) > 1:
            raise UsageError(
                f"hydra.launcher.{key}={count} would run each job {count} times in one folder.\n"
                "Leave it at 1. For several GPUs, set trainer.processes and "
                "hydra.launcher.gpus_per_node."
            )


def hiding_ctrl_c_from_submitit() -> AbstractContextManager[None]:
    """On Ctrl-C, submitit's local controller would kill its job a second later, saved or not."""
    return hiding_from_children(signal.SIGINT) if launcher_is("submitit") else nullcontext()


def is_orphan(supervisor: int) -> bool:
    """Whether this is a joblib worker whose sweep has died. Submitit's are meant to outlive it."""
    return launcher_is("joblib") and supervisor not in (os.getpid(), os.getppid())


def watching_time_limit() -> AbstractContextManager[Callable[[], bool]]:
    """Yield a function that says whether submitit's time-limit signal has arrived.

    The signal is kept from submitit's own handler, which would exit before the job had saved.
    """
    return (
        recording_signal(_time_limit_signal())
        if launcher_is("submitit")
        else nullcontext(lambda: False)
    )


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
