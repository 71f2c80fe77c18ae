"""Ends a run on several machines when one of them fails or is cut off.

torchrun ends the ranks of one machine together, but it can't tell that another machine has gone.
Left alone, the remaining ranks would wait in a collective until PyTorch's timeout.
"""

import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from orthotrain.errors import ON_PURPOSE, Interrupted, RunFailed, one_line
from orthotrain.system.signals import UNSAVED
from orthotrain.system.world import World, exit_with

BEAT_SECONDS = 1
GRACE_SECONDS = 3  # how long a rank has to end by itself after a peer has failed

_WORKING, _DONE = "working", "done"  # a beat carries one of these, or the rank's error


class Heartbeat:
    """A context that ends every rank if one of them fails, or is silent for `timeout` seconds.

    All ranks must enter it. They exchange beats in a thread and a process group of their own, so a
    rank that is busy compiling or saving still beats. On one machine this does nothing.
    """

    def __init__(self, world: World, timeout: float) -> None:
        self._world, self._timeout, self._state = world, timeout, _WORKING
        self._failure: RunFailed | None = None  # set when the beats show that a peer has failed
        self._record: Callable[[RunFailed], None] | None = None
        self._work_ended, self._beats_ended = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._watch, daemon=True)

    def __enter__(self) -> "Heartbeat":
        if self._world.spans_machines:
            self._world.barrier()  # a script's ranks may arrive more than `timeout` apart
            timeout = timedelta(seconds=self._timeout)
            self._group: Any = dist.new_group(backend="gloo", timeout=timeout)
            self._thread.start()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        """Tell the other ranks how this one has ended."""
        if not self._world.spans_machines:
            return
        # After a signal all ranks stop at the same step, and the first may still be saving it.
        if error is None or (isinstance(error, Interrupted) and error.message != UNSAVED):
            self._state = _DONE
        else:
            is_ours = isinstance(error, ON_PURPOSE)
            rank = f"Rank {self._world.rank}, on {socket.gethostname()},"
            self._state = f"{rank} has stopped: {error if is_ours else one_line(error)}"
        self._work_ended.set()
        self._thread.join()

    @contextmanager
    def reporting(self, record: Callable[[RunFailed], None] | None) -> Iterator[None]:
        """Raise a peer's failure in place of PyTorch's error, which names only a closed socket.

        A rank that is stuck in a collective can't raise. Its failure is passed to `record`
        instead, just before the process exits.
        """
        self._record = record
        try:
            yield
        except RuntimeError as error:
            may_be_a_symptom = self._world.spans_machines and not isinstance(error, RunFailed)
            if may_be_a_symptom and self._beats_ended.wait(2 * BEAT_SECONDS) and self._failure:
                raise self._failure from error
            raise
        finally:
            self._record = None

    def _watch(self) -> None:
        self._failure = self._exchange_beats()
        self._beats_ended.set()
        if self._failure and not self._work_ended.wait(GRACE_SECONDS):
            if record := self._record:
                record(self._failure)
            exit_with(self._failure)

    def _exchange_beats(self) -> RunFailed | None:
        """Beat until something fails, and return that. Returns None once any rank has finished."""
        states = [_WORKING] * self._world.size
        while True:
            try:
                dist.all_gather_object(states, self._state, self._group)
            except RuntimeError:  # a timeout, or a closed connection
                return RunFailed(
                    f"Rank {self._world.rank} has lost another rank, which died or was silent for "
                    f"trainer.peer_timeout={self._timeout:g} seconds.\nThe checkpoints are intact, "
                    "so go on with resume=auto, on any number of machines."
                )
            if errors := [state for state in states if state not in (_WORKING, _DONE)]:
                return RunFailed(errors[0])
            if _DONE in states:
                return None
            self._work_ended.wait(BEAT_SECONDS)
