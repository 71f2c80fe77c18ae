"""A mode in which launches only compile their kernels, side by side in threads."""

from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import torch
import triton
from triton.runtime.cache import triton_key

from orthotrain_triton.launching import rehearsed


@contextmanager
def compiling_in_threads() -> Iterator[None]:
    """On exit, wait for every kernel. Errors are dropped, since a real launch raises them again."""
    kernels: set[Any] = set()
    device = torch.cuda.current_device() if torch.cuda.is_available() else -1
    with ThreadPoolExecutor() as threads, triton.AsyncCompileMode(threads, ignore_errors=True):
        if device >= 0:  # the first launch would do these in turn, and each takes a while
            hashed = threads.submit(triton_key)
            triton.runtime.driver.active.get_current_target()
            hashed.result()
        token = rehearsed.set(kernels)
        try:
            yield
        finally:
            rehearsed.reset(token)
        for kernel in kernels:  # these queue behind every compilation, so none waits for ever
            # Triton clears `future` as the mode ends, so it has to be read before then.
            if isinstance(kernel, triton.FutureKernel) and kernel.future:
                threads.submit(_load, kernel.future, device)


def _load(compiled: Future[Any], device: int) -> None:
    """Build a kernel's launcher now. Triton 3.6 would run the C compiler at its first launch."""
    with torch.cuda.device(device):
        _ = compiled.result().run
