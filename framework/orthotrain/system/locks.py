"""Locks that are free again once their holder has died, on any file system."""

import errno
import fcntl
import tempfile
from pathlib import Path

from filelock import BaseFileLock, FileLock, SoftFileLease

LEASE_SECONDS = 20.0


def lock_on(path: Path) -> BaseFileLock:
    """A lock on `path`: the system's own, or a lease on a network file system that has none."""
    try:
        with tempfile.TemporaryFile(dir=path.parent) as probe:
            fcntl.flock(probe.fileno(), fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        if error.errno in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
            return SoftFileLease(path.with_name(f"{path.name}.held"), lease_duration=LEASE_SECONDS)
    return FileLock(path)


def seconds_to_wait(lock: BaseFileLock) -> float:
    """How long it takes to be sure that a lock's holder is alive, and not just passing through.

    A lease from another machine lapses only for a process that has watched it go unrenewed.
    """
    return 1 + (lock.lease_duration if isinstance(lock, SoftFileLease) else 0)
