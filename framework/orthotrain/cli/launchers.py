"""What a sweep has to know about the launcher that Hydra is using."""

import os
import signal
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

from hydra.core.hydra_config import HydraConfig

from orthotrain.signals import hiding_from_children, noting


def launcher_is(name: str) -> bool:
    """Whether `name` is part of the dotted path of the launcher's class."""
    return name in HydraConfig.get().launcher["_target_"]


def sparing_controllers() -> AbstractContextManager[None]:
    """On Ctrl-C, submitit's local controller would kill its job a second later, saved or not."""
    return hiding_from_children(signal.SIGINT) if launcher_is("submitit") else nullcontext()


def is_orphan(supervisor: int) -> bool:
    """Whether this is a joblib worker whose sweep has died. Submitit's are meant to outlive it."""
    return launcher_is("joblib") and supervisor not in (os.getpid(), os.getppid())


def watching_time_limit() -> AbstractContextManager[Callable[[], bool]]:
    """Holds submitit's warning back from its handler, which exits at once. Says if it has come."""
    return noting(_warning()) if launcher_is("submitit") else nullcontext(lambda: False)


def requeue() -> None:
    """Let submitit act on its warning. This returns only if the job has no attempts left."""
    try:
        signal.raise_signal(_warning())
    except RuntimeError as error:
        if not is_from_submitit(error):
            raise


def is_from_submitit(error: BaseException) -> bool:
    return type(error).__module__.startswith("submitit.")  # which may not be installed


def _warning() -> int:
    return signal.Signals["SIG" + os.environ.get("SUBMITIT_PREEMPT_SIGNAL", "USR2")]
