"""Compiles a run's kernels side by side, where its first step would compile them one by one."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import torch
import triton
from torch import Tensor, nn

from orthotrain import DropoutKey, Listener, Run
from orthotrain_triton.launching import compile_only


class Precompiler(Listener):
    def on_start(self, run: Run) -> None:
        trainer = run.config.trainer
        samples = min(trainer.batch_size, trainer.micro_batch_size or trainer.batch_size)
        shape = samples, run.config.model.sequence_length
        with suppress(torch.OutOfMemoryError):  # step 1 will say what to do about it
            rehearse(run.model, torch.zeros(shape, dtype=torch.int64, device=run.ops.device))
        torch.cuda.empty_cache()  # a captured step has another stream, which can't reuse this


def rehearse(model: nn.Module, tokens: Tensor) -> None:
    """Go through training and validation with no kernel run. The results are noise, and dropped."""
    weights = [x for x in model.parameters() if x.requires_grad]
    with _compiling_in_threads():
        torch.autograd.grad(model(tokens, tokens, key=DropoutKey(0)), weights)
        try:
            with torch.no_grad():
                model.eval()(tokens, tokens)
        finally:
            model.train()


@contextmanager
def _compiling_in_threads() -> Iterator[None]:
    token = compile_only.set(True)
    try:
        # Both modes hold in this thread alone, so backward has to stay in it.
        with (
            ThreadPoolExecutor() as threads,
            triton.AsyncCompileMode(threads, ignore_errors=True),  # step 1 will meet them again
            torch.autograd.set_multithreading_enabled(False),
        ):
            yield
    finally:
        compile_only.reset(token)
