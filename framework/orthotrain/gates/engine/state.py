"""PyTorch's global flags and the random generators, which a check resets and then restores."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import torch

from orthotrain.system.generators import restoring_generators, torch_generators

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


def generator_states(device: torch.device) -> bytes:
    return states_of(torch_generators(device))


def states_of(generators: Iterable[torch.Generator]) -> bytes:
    return b"".join(x.get_state().numpy().tobytes() for x in generators)


@contextmanager
def keeping_generators(device: torch.device) -> Iterator[None]:
    """Restore the generators of every GPU too, since a user's `torch.manual_seed` sets them all."""
    in_use = device.type == "cuda" or torch.cuda.is_initialized()
    with (
        restoring_generators(device),
        torch.random.fork_rng(range(torch.cuda.device_count() * in_use)),
    ):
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
