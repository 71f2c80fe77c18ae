"""A user's batch, which is a tensor or any nest of them, and the samples that it is made of."""

import copy
import dataclasses
import itertools
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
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


def _copy(x: Tensor) -> Tensor:
    return x.detach().clone()


def are_equal(a: Any, b: Any) -> bool:
    """Whether two batches hold the same tensors."""
    ours, theirs = dict(tensors_in(a)), dict(tensors_in(b))
    return ours.keys() == theirs.keys() and all(
        x.shape == y.shape and bool(((x == y) | (x.isnan() & y.isnan())).all())
        for x, y in ((ours[name], theirs[name]) for name in ours)
    )


@dataclass(frozen=True, eq=False)
class Samples:
    """Samples that can be split into parts, each of which makes a batch of its own."""

    items: Sequence[Any]
    collate: Callable[[list[Any]], Any]
    changes: Sequence[Callable[[Any], Any]] = ()  # what the switches that are on do to a batch

    def __len__(self) -> int:
        return len(self.items)

    def split(self, parts: int) -> list["Samples"]:
        """As many parts of nearly equal size, or one for each sample if there are fewer."""
        cuts = dict.fromkeys(len(self) * number // parts for number in range(parts + 1))
        return [
            dataclasses.replace(self, items=self.items[start:end])
            for start, end in itertools.pairwise(cuts)
        ]

    def batch(self) -> Any:
        """It collates copies, since a collator may edit the samples that it is given."""
        batch = self.collate([map_tensors(_copy, item) for item in self.items])
        for change in self.changes:
            changed = change(batch)
            batch = batch if changed is None else changed
        return batch

    def of(self, batch: Any) -> "Samples":
        return self


@dataclass(frozen=True)
class Rows:
    """Takes a batch's rows for its samples. Tensors of another length go to every part."""

    size: int = 1  # rows to a sample
    stacked: bool = False  # every sample's first row comes before any second one

    def of(self, batch: Any) -> Samples:
        count, rest = divmod(sample_count(batch), self.size)
        if rest or not count:
            return Samples([None], lambda _: batch)
        return Samples(range(count), partial(self._take, batch, count))

    def _take(self, batch: Any, count: int, numbers: list[int]) -> Any:
        span = slice(numbers[0], numbers[-1] + 1)

        def part(x: Tensor) -> Tensor:
            if x.shape[:1] == (count,):
                return x[span]
            if x.shape[:1] != (count * self.size,):
                return x
            if self.stacked:
                return torch.unflatten(x, 0, (self.size, count))[:, span].flatten(0, 1)
            return torch.unflatten(x, 0, (count, self.size))[span].flatten(0, 1)

        return map_tensors(part, batch)


Sampling = Samples | Rows  # how a batch is taken apart
