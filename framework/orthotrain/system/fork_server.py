"""The process that imports torch once, and forks each worker. This file doesn't import torch."""

import multiprocessing
import signal
import tempfile
from multiprocessing import forkserver
from typing import Any

LONGEST_TMPDIR = 70  # bytes; a socket's path has room for 103, and multiprocessing adds 32


def worker_context(imports: str = "orthotrain.trainer") -> Any:
    """The multiprocessing context of workers.

    The server never touches a GPU or starts a thread, so it is safe to fork. It listens on a socket
    under TMPDIR. Where that isn't possible, each worker is spawned afresh.
    """
    if len(tempfile.gettempdirb()) > LONGEST_TMPDIR:
        return multiprocessing.get_context("spawn")
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([imports])
    return context


def start_early(imports: str) -> None:
    """Have the server import a module while this process does. Its workers ignore Ctrl-C."""
    if worker_context(imports).get_start_method() == "forkserver":
        handler = signal.signal(signal.SIGINT, signal.SIG_IGN)  # or it would print a traceback
        try:
            forkserver.ensure_running()
        finally:
            signal.signal(signal.SIGINT, handler)
