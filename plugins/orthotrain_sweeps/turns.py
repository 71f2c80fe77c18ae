"""Lets the jobs of one process run one at a time, in the order in which they ask.

They change over only between steps. So none sees another's seed in a global generator, or calls
CUDA while another captures a graph, and their kernels still run side by side.
"""

import gc
import logging
import os
import pickle
import threading
import time
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

TURN_SECONDS = 0.002  # after so long, a job that has more to queue lets the others queue theirs

_log = logging.getLogger("orthotrain")
_queue, _guard = deque[threading.Event](), threading.Lock()  # the first one has the turn


class Turn:
    """One job's place in the queue."""

    def __init__(self, on_first_step: Callable[[], None]) -> None:
        self.stream: torch.cuda.Stream | None = None
        self._on_first_step: Callable[[], None] | None = on_first_step

    def __enter__(self) -> "Turn":
        with _guard:
            _queue.append(is_mine := threading.Event())
            _queue[0].set()
        is_mine.wait()
        self._since = time.monotonic()
        return self

    def __exit__(self, *error: object) -> None:
        with _guard:
            _queue.popleft()
            if _queue:
                _queue[0].set()

    def give_way(self, waits: bool) -> None:
        if self._on_first_step:
            self._on_first_step()
            self._on_first_step = None
        if waits and self.stream:
            # Without `blocking`, each waiting thread would spin on a core.
            done = self.stream.record_event(torch.cuda.Event(blocking=True))
            with self._left():
                done.synchronize()
        elif len(_queue) > 1 and time.monotonic() > self._since + TURN_SECONDS:
            with self._left():
                pass

    def aside(self, function: Callable[[], Any]) -> Any:
        """Call it in a fork, on another core. Like a DataLoader's, that may use one thread only."""
        reader, writer = os.pipe()
        with warnings.catch_warnings(action="ignore"):  # about threads, which are all waiting
            child = os.fork()
        if not child:
            try:
                os.close(reader)  # or a long answer would wait for ever if the parent died
                gc.disable()  # it might free a tensor on the GPU
                torch.set_num_threads(1)
                with os.fdopen(writer, "wb") as pipe:
                    pickle.dump(function(), pipe)
            finally:
                os._exit(0)
        os.close(writer)
        with self._left(), os.fdopen(reader, "rb") as answers:
            answer = answers.read()
            os.waitpid(child, 0)
        return pickle.loads(answer) if answer else function()  # which then raises its error here

    @contextmanager
    def _left(self) -> Iterator[None]:
        handlers = _log.handlers  # they write this job's train.log
        self.__exit__()
        try:
            yield
        finally:
            self.__enter__()
            _log.handlers = handlers
