"""Locks that are free again once their holder has died, on any file system."""

import errno
import os
import socket
import sys
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path

from filelock import FileLock, Timeout

if sys.platform != "win32":
    import fcntl

RENEWAL_SECONDS, LAPSE_SECONDS = 5, 60


def lock_on(path: Path) -> "FileLock | Lease":
    """A lock on `path`: the system's own, or a `Lease` on a network file system that has none."""
    if sys.platform != "win32":
        try:
            with tempfile.TemporaryFile(dir=path.parent) as probe:
                fcntl.flock(probe.fileno(), fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
                return Lease(path.with_name(f"{path.name}.lease"))
    return FileLock(path)


class Lease:
    """A lock file that names its holder, and expires unless the holder keeps touching it.

    It has the `acquire` and `release` of `FileLock`.
    """

    def __init__(self, path: Path) -> None:
        self.path, self._holder = path, f"{socket.gethostname()} {os.getpid()}"
        self._released: threading.Event | None = None

    def acquire(self, timeout: float = -1) -> None:
        """Take the lock, or raise `Timeout`. A negative timeout waits for ever."""
        deadline = time.monotonic() + timeout
        while True:
            with suppress(FileExistsError), self.path.open("x", encoding="utf-8") as file:
                file.write(self._holder)
                break
            with suppress(FileNotFoundError):
                if self._has_lapsed():
                    self.path.unlink()
                elif timeout >= 0 and time.monotonic() >= deadline:
                    raise Timeout(str(self.path))
                else:
                    time.sleep(0.1)
        self._released = threading.Event()
        threading.Thread(target=self._renew, args=[self._released], daemon=True).start()

    def release(self) -> None:
        if self._released:
            self._released.set()
            self._released = None
            with suppress(OSError):
                if self.path.read_bytes() == self._holder.encode():
                    self.path.unlink()

    def _renew(self, released: threading.Event) -> None:
        while not released.wait(RENEWAL_SECONDS):
            with suppress(OSError):
                os.utime(self.path)

    def _has_lapsed(self) -> bool:
        """Whether the holder has stopped renewing, or was on this machine and has died."""
        host, _, pid = self.path.read_bytes().decode(errors="replace").partition(" ")
        if host == socket.gethostname() and pid.isdecimal():
            try:
                os.kill(int(pid), 0)
            except OSError as error:
                if error.errno == errno.ESRCH:
                    return True
        return time.time() > self.path.stat().st_mtime + LAPSE_SECONDS
