"""A user's batch, which is a tensor or any nest of tuples, lists, dicts and dataclasses."""

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from types import SimpleNamespace
from typing import Any

from torch import Tensor


def tensors_in(value: Any, name: str = "") -> Iterator[tuple[str, Tensor]]:
    """Each tensor in a batch or in a model's output, with its path."""
    if isinstance(value, Tensor):
        yield name, value
    elif isinstance(value, Mapping):
        for key, item in value.items():
            yield from tensors_in(item, f"{name}.{key}")
    elif isinstance(value, tuple | list):
        for index, item in enumerate(value):
            yield from tensors_in(item, f"{name}[{index}]")
    elif _is_record(value):
        yield from tensors_in(vars(value), name)


def map_tensors(change: Callable[[Tensor], Tensor], value: Any) -> Any:
    """A copy with each tensor changed, in containers of the same types."""
    if isinstance(value, Tensor):
        return change(value)
    if isinstance(value, Mapping):
        mapping = copy.copy(value) if isinstance(value, MutableMapping) else dict(value)
        for key, item in value.items():
            mapping[key] = map_tensors(change, item)
        return mapping
    if isinstance(value, tuple | list):
        items = [map_tensors(change, item) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if _is_record(value):
        record = copy.copy(value)
        for key, item in vars(value).items():
            object.__setattr__(record, key, map_tensors(change, item))  # it may be frozen
        return record
    return value


def _is_record(value: Any) -> bool:
    is_record = dataclasses.is_dataclass(type(value)) or isinstance(value, SimpleNamespace)
    return is_record and hasattr(value, "__dict__")


def sample_count(batch: Any) -> int:
    """The length of the first tensor that has an axis, or 1 if none has."""
    return next((len(x) for _, x in tensors_in(batch) if x.ndim), 1)


def halves(batch: Any) -> list[Any]:
    """Split a batch in two, unless it has one sample. Tensors of another length go to both."""
    count = sample_count(batch)

    def part(samples: slice) -> Any:
        return map_tensors(lambda x: x[samples] if x.shape[:1] == (count,) else x, batch)

    return [part(slice(count // 2)), part(slice(count // 2, None))] if count > 1 else [batch]
