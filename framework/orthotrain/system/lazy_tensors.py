"""Tensors in files, which are read one at a time, and only in the rows that are wanted."""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

Blocks = Sequence[Tensor]  # of one tensor's rows, in order
Description = tuple[torch.Size, torch.dtype]

_SHARED_MAP = 1 << 26  # bytes


class LazyTensors(Mapping[str, Tensor]):
    """A state dict that holds no tensor. For each name it has a function that gives its blocks.

    Those should be views of files, as from `in_files`, which take memory only while in use. Give a
    shape and a dtype in `descriptions` for any that is computed, and it is only read when needed.
    """

    def __init__(
        self,
        readers: Mapping[str, Callable[[], Blocks]],
        descriptions: Mapping[str, Description] | None = None,
    ) -> None:
        self.readers, self._descriptions = dict(readers), descriptions or {}

    @classmethod
    def of(cls, tensors: Mapping[str, Tensor]) -> "LazyTensors":
        if isinstance(tensors, LazyTensors):
            return tensors
        return cls({name: partial(list, [x]) for name, x in tensors.items()})

    @classmethod
    def in_files(cls, paths: Sequence[Path]) -> "LazyTensors":
        """A name that several of the safetensors files have is their rows, end to end."""
        maps, holders = _Maps(), dict[str, list[Path]]()
        for path in paths:
            with safe_open(path, framework="pt") as file:
                for name in file.keys():  # noqa: SIM118
                    holders.setdefault(name, []).append(path)
        return cls({name: partial(maps.views, name, where) for name, where in holders.items()})

    def described(self, name: str) -> Description:
        if name in self._descriptions:
            return self._descriptions[name]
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


class _Maps:
    """Gives views of tensors in safetensors files.

    Opening a file reads its whole header, so neighbours share a map. A map keeps in memory all that
    has been read or written through it, so it gives no tensor twice, and about `_SHARED_MAP` bytes.
    """

    def __init__(self) -> None:
        self._files: dict[Path, Any] = {}
        self._given: dict[str, int] = {}  # the bytes of each tensor
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[type, tuple[()]]:
        """A copy, or another process, opens its own."""
        return _Maps, ()

    def views(self, name: str, paths: Sequence[Path]) -> list[Tensor]:
        with self._lock:
            if name in self._given:
                self._files, self._given = {}, {}
            for path in (path for path in paths if path not in self._files):
                self._files[path] = safe_open(path, framework="pt")
            views = [self._files[path].get_tensor(name) for path in paths]
            self._given[name] = sum(x.nbytes for x in views)
            if sum(self._given.values()) > _SHARED_MAP:
                self._files, self._given = {}, {}
            return views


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
