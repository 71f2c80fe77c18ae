"""Tensors in files, which are read one at a time, and only in the rows that are wanted."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor

Blocks = Sequence[Tensor]  # of one tensor's rows, in order


class LazyTensors(Mapping[str, Tensor]):
    """A state dict that holds no tensor. For each name it has a function that gives its blocks.

    Those should be views of files, as `mapped` gives, which take memory only while they are in use.
    """

    def __init__(self, readers: Mapping[str, Callable[[], Blocks]]) -> None:
        self.readers = dict(readers)

    @classmethod
    def of(cls, tensors: Mapping[str, Tensor]) -> "LazyTensors":
        if isinstance(tensors, LazyTensors):
            return tensors
        return cls({name: partial(list, [x]) for name, x in tensors.items()})

    @classmethod
    def in_files(cls, paths: Sequence[Path]) -> "LazyTensors":
        """A name that several of the safetensors files have is their rows, end to end."""
        places: dict[str, list[tuple[Path, str]]] = {}
        for path in paths:
            with safe_open(path, framework="pt") as file:
                for name in file.keys():  # noqa: SIM118
                    places.setdefault(name, []).append((path, name))
        return cls({name: partial(cls.mapped, where) for name, where in places.items()})

    @staticmethod
    def mapped(places: Sequence[tuple[Path, str]]) -> list[Tensor]:
        """A view of each named tensor in its safetensors file."""
        return [safe_open(path, framework="pt").get_tensor(name) for path, name in places]

    def described(self, name: str) -> tuple[torch.Size, torch.dtype]:
        first, *rest = blocks = self.readers[name]()
        shape = (sum(map(len, blocks)), *first.shape[1:]) if rest else first.shape
        return torch.Size(shape), first.dtype

    def __getitem__(self, name: str) -> Tensor:
        return joined(self.readers[name]())

    def __contains__(self, name: object) -> bool:
        return name in self.readers

    def __iter__(self) -> Iterator[str]:
        return iter(self.readers)

    def __len__(self) -> int:
        return len(self.readers)


def joined(blocks: Blocks) -> Tensor:
    return torch.cat(list(blocks)) if len(blocks) > 1 else blocks[0]


@torch.no_grad()
def copy_rows(target: Tensor, blocks: Blocks, first: int = 0) -> None:
    """Fill `target` from the row `first` on. Any cast is done on its device."""
    if target.ndim == 0:
        target.copy_(blocks[0])
    for block in blocks if target.ndim else ():
        rows = block[max(first, 0) : max(first + len(target), 0)]
        target[max(-first, 0) :][: len(rows)].copy_(rows.to(target.device))
        first -= len(block)
