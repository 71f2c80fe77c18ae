"""What a run needs, what it has used, and what to change when it doesn't fit."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._pytree import tree_leaves

from orthotrain.batch import Batch
from orthotrain.config import Config
from orthotrain.errors import RunFailed, UsageError
from orthotrain.masks import DropoutKey
from orthotrain.model import parameter_count
from orthotrain.system.devices import host_memory
from orthotrain.system.dispatch import DispatchMode
from orthotrain.system.world import World
from orthotrain.training.backprop import Backprop, autocast, micro_batch_sizes
from orthotrain.training.dry_runs import leaving_no_trace

# The fewest state tensors that an optimizer keeps for each parameter. Others are counted as none.
MOMENTS = {"adamw": 2, "muon": 1}
BYTES_PER_TOKEN = 32  # in int64: a token and its target, as drawn and as the step holds them
PROBE_LENGTH = 512  # tokens; what a longer sample keeps is extrapolated

_SMALLER_STATE = (
    "a smaller model.width, model.layers or model.vocab_size, "
    "or trainer.strategy=fsdp with more trainer.processes"
)
_SMALLER_ACTIVATIONS = (
    "a smaller trainer.micro_batch_size, ops.recompute=on, ops.attention=flash, "
    "trainer.precision=bf16 or, on a GPU, ops.loss=fused"
)
_SMALLER_RUN = (
    f"For smaller activations, use {_SMALLER_ACTIVATIONS}.\n"
    f"For smaller weights and optimizer state, use {_SMALLER_STATE}."
)


def capacity(device: torch.device) -> int:
    """The bytes that one process can have at most."""
    if device.type == "cuda":
        return int(torch.cuda.get_device_properties(device).total_memory)
    return host_memory() // int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def refuse_oversized_state(config: Config, device: torch.device, world: World) -> None:
    """Refuse a model or a batch that can't fit, from the config, before either is allocated."""
    model, batch_size = config.model, config.trainer.batch_size
    if count := parameter_count(model):
        what = f"A model of {count:,} parameters, with its gradients and optimizer state,"
        _refuse_over(_state_bytes(count, config, world), device, what, _SMALLER_STATE)
    what = f"trainer.batch_size={batch_size} at model.sequence_length={model.sequence_length}"
    tokens = batch_size * model.sequence_length
    _refuse_over(tokens * BYTES_PER_TOKEN, device, what, "a smaller value of either")


def refuse_oversized_batch(backprop: Backprop, batch: Batch, config: Config, world: World) -> None:
    """Refuse a micro-batch whose activations can't fit.

    It measures what a small forward pass keeps, so it holds for any model and implementations.
    """
    shape, trainer, device = config.model, config.trainer, batch.tokens.device
    samples, length = micro_batch_sizes(trainer, world.size)[0], shape.sequence_length
    state = _state_bytes(sum(p.numel() for p in backprop.model.parameters()), config, world)
    # A generous upper bound on what backward keeps: `layer` numbers a token in each layer, in fp32.
    layer = 24 * shape.width + 6 * shape.mlp_width + 4 * shape.heads * length
    at_most = 4 * samples * length * (shape.layers * layer + 3 * (shape.vocab_size or 0))
    if state + at_most < capacity(device):
        return  # it surely fits, and measuring would compile kernels for shapes that go unused

    def per_token(length: int) -> float:
        full = batch.tokens.shape[1]
        one = batch[:1].map(lambda x: (x[:, :length] if x.shape[1:2] == (full,) else x).clone())
        two = one.map(lambda x: torch.cat((x, x)))
        return (_kept_bytes(backprop, two) - _kept_bytes(backprop, one)) / length

    each = per_token(min(length, PROBE_LENGTH))
    if length > PROBE_LENGTH:  # an attention that keeps its scores keeps more for each token
        half = PROBE_LENGTH // 2
        each += max(0, each - per_token(half)) * (length - PROBE_LENGTH) / half
    what = (
        f"A forward pass of {samples:,} samples (trainer.batch_size={trainer.batch_size}) "
        f"at model.sequence_length={length}"
    )
    _refuse_over(state + each * samples * length, device, what, _SMALLER_ACTIVATIONS)


def _state_bytes(parameters: int, config: Config, world: World) -> int:
    holders = world.size if config.trainer.strategy == "fsdp" else 1
    # A parameter has a weight, a gradient and its moments, in fp32. If any may be frozen, only the
    # weights are counted, so that the estimate stays a lower bound.
    if config.adapter.rank:
        return parameters * 2 // holders  # a frozen base may be in 16 bits
    tensors = 2 + MOMENTS.get(config.optimizer.name, 0)
    if any(group.get("frozen") for group in config.optimizer.groups):
        tensors = 1
    return parameters * 4 * tensors // holders


class _Allocations(DispatchMode):
    """Notes the memory of each tensor that an operator returns, without keeping it alive."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.sizes: dict[StorageWeakRef, int] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        returned = func(*args, **kwargs or {})
        for x in tree_leaves(returned):
            if isinstance(x, Tensor) and x.layout == torch.strided:
                self.sizes[StorageWeakRef(x.untyped_storage())] = x.untyped_storage().nbytes()
        return returned


def _kept_bytes(backprop: Backprop, batch: Batch) -> int:
    """What is still allocated after a forward pass, for backward to use."""
    device = batch.tokens.device
    with leaving_no_trace(backprop.model, device, backprop.objective):
        with autocast(device, backprop.dtype), _Allocations() as made:
            _loss = backprop.forward(batch, key=DropoutKey(0))  # it holds the graph
        return sum(size for storage, size in made.sizes.items() if not storage.expired())


def _refuse_over(needed: float, device: torch.device, what: str, remedy: str) -> None:
    if needed > (available := capacity(device)):
        raise UsageError(
            f"{what} can't fit: it needs an estimated {needed / 2**30:,.1f} GiB of memory or more, "
            f"and {device} has {available / 2**30:,.1f} GiB.\nUse {remedy}."
        )


@contextmanager
def explaining_out_of_memory(advice: str = _SMALLER_RUN) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        on_cpu = isinstance(error, MemoryError) or "DefaultCPUAllocator" in str(error)
        if not (on_cpu or isinstance(error, torch.OutOfMemoryError)):
            raise
        cause = ". ".join(str(error).split(". ")[:3])
        raise RunFailed(f"The run is out of memory: {cause}\n{advice}") from error


def reset_peak_memory(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
    else:
        with suppress(OSError):
            Path("/proc/self/clear_refs").write_text("5")


def peak_memory(device: torch.device) -> int:
    """The most bytes held by a GPU's tensors, or on a CPU by the process less its mapped files."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    sizes = dict(re.findall(r"(\w+):\s+(\d+) kB", Path("/proc/self/status").read_text()))
    return 1024 * (int(sizes.get("VmHWM") or sizes["VmRSS"]) - int(sizes.get("RssFile", 0)))
