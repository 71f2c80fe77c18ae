"""The weights that an adapter leaves frozen. They stay small, and checkpoints leave them out."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from orthotrain.runs.checkpoints import Checkpoint, tensors_checksum
from orthotrain.runs.start import Start
from orthotrain.system.lazy_tensors import LazyTensors
from orthotrain.system.sharding import local
from orthotrain.system.unfilled import convert, values_of, whole_values


@dataclass(frozen=True)
class Base:
    name: str
    checksum: int | None
    weights: list[str]  # those of the model's that are frozen, and are as the base has them


def frozen_weights(model: nn.Module) -> dict[str, Tensor]:
    named = model.named_parameters(remove_duplicate=False)
    return {name: x for name, x in named if not x.requires_grad}


def base_of(model: nn.Module, start: Start, loaded: LazyTensors) -> Base | None:
    """For a model that is still in fp32, for the CPU. One that is drawn from the seed has none."""
    if start.base is None:
        return None
    if isinstance(source := start.source, Checkpoint) and source.result.base:
        checksum, names = source.result.base_checksum, loaded.keys() - source.own_weights().keys()
    else:
        checksum, names = tensors_checksum(loaded), set(loaded)

    def is_as_loaded(name: str, x: Tensor) -> bool:
        if (values := values_of(x)) and values.read is loaded.readers[name]:
            return True
        return torch.equal(whole_values(x), loaded[name].to(x.dtype))

    frozen = {name: x for name, x in frozen_weights(model).items() if name in names}
    return Base(start.base, checksum, [name for name, x in frozen.items() if is_as_loaded(name, x)])


def narrow(model: nn.Module, dtypes: Mapping[str, torch.dtype], dtype: torch.dtype) -> None:
    """In a run of 16 bits, put back in 16 bits each frozen weight that came so.

    A matrix that came in the other such dtype takes the run's, as any product would round it to.
    """
    for name, x in frozen_weights(model).items() if dtype.itemsize == 2 else ():
        own = dtypes.get(name, torch.float32)
        if own == dtype or (own.itemsize == 2 and x.ndim > 1):
            convert(x, x.device, dtype)


def row_sums(model: nn.Module, base: Base | None) -> list[Tensor]:
    """Enough to notice that other code has changed the base, with no copy of it."""
    weights = dict(model.named_parameters(remove_duplicate=False))
    shards = (local(weights[name]).detach() for name in (base.weights if base else ()))
    return [x.flatten(1).sum(1, dtype=torch.float32) if x.ndim > 1 else x.clone() for x in shards]
