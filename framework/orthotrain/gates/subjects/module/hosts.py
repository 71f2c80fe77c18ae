"""Runs a variant in this process, in a process of its own, or in each of two DDP ranks."""

import dataclasses
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch

from orthotrain.distributed.world import local_group
from orthotrain.errors import Declined, RunFailed, one_line
from orthotrain.gates.engine.checks import Context, Mismatch
from orthotrain.gates.engine.state import plain_state
from orthotrain.gates.engine.workers import crash_reason
from orthotrain.gates.subjects.module.switches import DDP
from orthotrain.gates.subjects.module.variants import Recipe, Variant
from orthotrain.processes import Died, Holder, answers

# Calls a function on the variant, in whichever process has it, and returns each rank's answer.
Host = Callable[[Callable[[Variant], Any]], list[Any]]

_until_exit = ExitStack()  # contexts that stay open for the rest of a worker's life


@contextmanager
def hosting(recipe: Recipe, context: Context) -> Iterator[Host]:
    ranks = 2 if any(switch.name == DDP for switch in recipe.switches) else 1
    if ranks == 1 and not any(switch.isolated for switch in recipe.switches):
        variant = Variant(recipe)
        yield lambda function: [function(variant)]
        return

    def ask(function: Callable[[Variant], Any]) -> list[Any]:
        for worker in workers:
            worker.send(function)
        return wait()

    def wait() -> list[Any]:
        deadline = time.monotonic() + context.gate.timeout

        def keep_time() -> None:
            if time.monotonic() > deadline:
                raise TimeoutError

        try:
            return answers(workers, meanwhile=keep_time)
        except (Died, TimeoutError) as error:
            raise Mismatch(crash_reason(error, context)) from None

    with ExitStack() as stack:
        rendezvous = Path(stack.enter_context(tempfile.TemporaryDirectory())) / "store"
        threads, workers = max(1, torch.get_num_threads() // ranks), []
        try:
            for rank in range(ranks):
                make = partial(_make_there, recipe, rank, ranks, rendezvous)
                worker = Holder(f"Process {rank}", make, threads=threads)
                workers.append(stack.enter_context(closing(worker)))
            wait()
        except (Declined, Mismatch):
            raise
        except Exception as error:  # pickling the subject failed, or loading it in the worker did
            why = str(error).splitlines()[-1] if isinstance(error, RunFailed) else one_line(error)
            raise Declined(f"the subject can't be sent to another process ({why})") from error
        yield ask


def _make_there(recipe: Recipe, rank: int, ranks: int, rendezvous: Path) -> Variant:
    _until_exit.enter_context(plain_state(recipe.device))
    if ranks > 1:  # gloo, since it lets two ranks share one GPU
        _until_exit.enter_context(local_group(torch.device("cpu"), rank, ranks, rendezvous))
    return Variant(dataclasses.replace(recipe, seed=(recipe.seed + rank) % 2**64))
