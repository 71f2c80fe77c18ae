"""Ends a rank whose peers on other machines have gone, which it would otherwise wait for."""

import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

import torch
import torch.distributed as dist

from orthotrain.errors import RunFailed

BEAT_SECONDS = 1
GRACE_SECONDS = 5  # for the rank's own work to meet the same loss, and end in the usual way


@contextmanager
def watching_peers(timeout: float, record: Callable[[RunFailed], None]) -> Iterator[None]:
    """Every rank must enter this. If one then fails, or is silent for `timeout` seconds, all end.

    The ranks exchange beats in a thread and a group of their own, so slow work, such as one rank's
    compiling or saving, is no silence. A rank that is stuck in a collective can't be made to
    raise, so its error goes to `record` and to standard error, and its process exits with 1.
    """
    group = dist.new_group(backend="gloo", timeout=timedelta(seconds=timeout))
    ended, lost = threading.Event(), threading.Event()
    own = torch.zeros(2, dtype=torch.int64)  # whether this rank has finished, and has failed
    loss = RunFailed(
        f"Rank {dist.get_rank()} has lost another rank, which failed, died or was silent for "
        f"trainer.peer_timeout={timeout:g} seconds.\nSee the other machines' output. The "
        "checkpoints are intact, so go on with resume=auto, on any number of machines."
    )

    def beat() -> None:
        try:
            while True:
                dist.all_reduce(counts := own.clone(), group=group)
                if counts[0] == dist.get_world_size():
                    return
                if counts[1]:
                    break
                ended.wait(BEAT_SECONDS)
        except RuntimeError:  # a timeout, or a closed connection
            pass
        lost.set()
        if not ended.wait(GRACE_SECONDS):
            record(loss)
            print(loss, file=sys.stderr, flush=True)
            os._exit(1)

    def end(*, failed: bool) -> None:
        own[int(failed)] = 1
        ended.set()
        thread.join()

    thread = threading.Thread(target=beat, daemon=True)
    thread.start()
    try:
        yield
    except BaseException as error:
        # An error from a collective only says that a connection closed. The next beat says why.
        is_raw = isinstance(error, RuntimeError) and not isinstance(error, RunFailed)
        follows_a_loss = is_raw and lost.wait(2 * BEAT_SECONDS)
        end(failed=not isinstance(error, KeyboardInterrupt))
        if follows_a_loss:
            raise loss from error
        raise
    end(failed=False)
