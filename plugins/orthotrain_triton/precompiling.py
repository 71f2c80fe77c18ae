"""Compiles a run's kernels side by side, where its first step would compile them one by one."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import Any

import torch
import triton
from torch import Tensor, nn

from orthotrain import DropoutKey, Listener, Run
from orthotrain_triton.launching import rehearsed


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
    with _compiling_in_threads(tokens):
        torch.autograd.grad(model(tokens, tokens, key=DropoutKey(0)), weights)
        try:
            with torch.no_grad():
                model.eval()(tokens, tokens)
        finally:
            model.train()


@contextmanager
def _compiling_in_threads(beside: Tensor) -> Iterator[None]:
    """Errors in the threads are dropped, since step 1 will meet them again."""
    kernels: set[Any] = set()
    with ThreadPoolExecutor() as threads:
        token = rehearsed.set(kernels)
        try:
            # Both modes hold in this thread alone, so backward has to stay in it.
            with (
                triton.AsyncCompileMode(threads, ignore_errors=True),
                torch.autograd.set_multithreading_enabled(False),
            ):
                yield
        finally:
            rehearsed.reset(token)
        for kernel in kernels:
            if isinstance(kernel, triton.FutureKernel):
                threads.submit(_load, kernel, beside)


def _load(kernel: triton.FutureKernel, beside: Tensor) -> None:
    """Triton 3.6 runs the C compiler for each kernel's launcher, when that is first asked for."""
    with torch.cuda.device_of(beside):
        _ = kernel.result().run
