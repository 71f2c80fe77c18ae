"""Locks and tensor files that behave alike on any file system."""

import errno
import fcntl
import tempfile
from pathlib import Path

from filelock import BaseFileLock, FileLock, SoftFileLease
from safetensors.torch import save_file
from torch import Tensor

from orthotrain.errors import UsageError

LEASE_SECONDS = 20.0


def lock_on(path: Path) -> BaseFileLock:
    """A lock that is free once its holder dies: the system's, or a lease where a mount has none."""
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


def save_tensors(
    tensors: dict[str, Tensor], path: Path, metadata: dict[str, str] | None = None
) -> None:
    """Save with the permissions that the umask gives. The library would allow only the owner."""
    require_utf8(path)
    path.touch()
    mode = path.stat().st_mode
    save_file(tensors, path, metadata)
    if path.stat().st_mode != mode:  # some mounts have one mode for all files, and refuse chmod
        path.chmod(mode)


def require_utf8(path: Path) -> None:
    try:
        str(path).encode()
    except UnicodeError as error:
        raise UsageError(f"{path} isn't named in UTF-8, which safetensors needs.") from error
