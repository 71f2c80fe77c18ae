"""PyTorch's global flags and the random generators, which a check resets and then restores."""

import pickle
import random
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import numpy as np
import torch

_BACKENDS: Any = torch.backends
_CUDA, _CUDNN, _MKLDNN = _BACKENDS.cuda, _BACKENDS.cudnn, _BACKENDS.mkldnn


def _attribute(owner: object, name: str) -> tuple[Callable[[], Any], Callable[[Any], None]]:
    return partial(getattr, owner, name), partial(setattr, owner, name)


# How to read each flag and how to set it. PyTorch has an old and a new way to set the precision
# of fp32 products. The old one also sets the new, so it has to be restored first.
_FLAGS: list[tuple[Callable[[], Any], Callable[[Any], object]]] = [
    (torch.get_float32_matmul_precision, torch.set_float32_matmul_precision),
    _attribute(_CUDNN, "allow_tf32"),
    *(
        _attribute(owner, "fp32_precision")
        for owner in (_CUDA.matmul, _MKLDNN.matmul, _CUDNN.conv, _CUDNN.rnn)
    ),
    *(_attribute(_CUDNN, name) for name in ("enabled", "benchmark", "deterministic")),
    *(
        (getattr(_CUDA, f"{name}_sdp_enabled"), getattr(_CUDA, f"enable_{name}_sdp"))
        for name in ("math", "flash", "mem_efficient", "cudnn")
    ),
    (torch.get_default_dtype, torch.set_default_dtype),
    (torch.get_deterministic_debug_mode, torch.set_deterministic_debug_mode),
    *(
        (partial(torch.is_autocast_enabled, kind), partial(torch.set_autocast_enabled, kind))
        for kind in ("cpu", "cuda")
    ),
    (torch.get_num_threads, torch.set_num_threads),
]


@contextmanager
def plain_state(device: torch.device) -> Iterator[None]:
    """Turn TF32 and autocast off, and gradients on. Flags and generators are restored after."""
    with (
        _keeping_flags(),
        keeping_generators(device),
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.cuda.device(device if device.type == "cuda" else -1),
    ):
        # This can't be `with torch.autocast(enabled=False)`. Inside any autocast context, a
        # check's own autocast would keep its cached casts of the weights.
        torch.set_autocast_enabled(device.type, False)
        torch.set_float32_matmul_precision("highest")
        _CUDNN.allow_tf32 = False
        yield
        if device.type == "cuda":
            torch.cuda.synchronize()  # so that the device's own errors are raised here


def in_backward() -> bool:
    """Whether autograd is running, as it is when a checkpoint recomputes."""
    return bool(torch._C._current_graph_task_id() != -1)


def products_are_coarse() -> bool:
    """Whether fp32 matrix products round their inputs to TF32 or bf16."""
    return any(x.matmul.fp32_precision in ("tf32", "bf16") for x in (_CUDA, _MKLDNN))


def generator_of(device: torch.device) -> torch.Generator:
    if device.type == "cuda":
        torch.cuda.init()
        return torch.cuda.default_generators[device.index]
    return torch.default_generator


def generator_states(device: torch.device) -> bytes:
    return states_of([torch.default_generator, generator_of(device)])


def states_of(generators: Iterable[torch.Generator]) -> bytes:
    return b"".join(x.get_state().numpy().tobytes() for x in generators)


def python_generator_states() -> bytes:
    return pickle.dumps((random.getstate(), np.random.get_state()))


def seed_generators(seed: int, device: torch.device) -> None:
    """Seed the generators of Python, NumPy, the CPU and the device."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    for generator in torch.default_generator, generator_of(device):
        generator.manual_seed(seed)


@contextmanager
def keeping_generators(device: torch.device) -> Iterator[None]:
    in_use = device.type == "cuda" or torch.cuda.is_initialized()
    with ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        stack.enter_context(torch.random.fork_rng(range(torch.cuda.device_count() * in_use)))
        yield


@contextmanager
def _keeping_flags() -> Iterator[None]:
    before = [_value(read) for read, _ in _FLAGS]
    try:
        yield
    finally:
        for (read, write), value in zip(_FLAGS, before, strict=True):
            if value is not None and _value(read) != value:
                write(value)


def _value(read: Callable[[], Any]) -> Any:
    """A flag's value, or None if PyTorch refuses to read it because a newer flag disagrees."""
    with suppress(RuntimeError):
        return read()
    return None
