"""Lets one launch work on a list of tensors, which the kernel finds in a table of addresses."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
import triton
import triton.language as tl
from torch import Tensor

Tensors = Sequence[Tensor]


def table_of(*rows: Sequence[int], beside: Tensor) -> Tensor:
    """The rows as int64 on the device.

    A CUDA graph can't hold a copy from the host's memory, so they travel as a kernel's arguments.
    """
    table = torch.zeros(len(rows), len(rows[0]), dtype=torch.int64, device=beside.device)
    torch._foreach_add_(table.view(-1).unbind(), [value for row in rows for value in row])
    return table


def addresses(tensors: Tensors, count: int) -> list[int]:
    return [x.data_ptr() for x in tensors] or [0] * count


def dense(tensors: Tensors) -> list[Tensor]:
    """The tensors, with a copy in place of each that isn't contiguous and aligned to 16 bytes."""
    return [
        x
        if x.is_contiguous() and x.data_ptr() % 16 == 0
        else x.clone(memory_format=torch.contiguous_format)
        for x in tensors
    ]


@contextmanager
def written_densely(*lists: Tensors) -> Iterator[list[list[Tensor]]]:
    """Each list as `dense` gives it. What is written to a copy ends up in its original."""
    stand_ins = [dense(tensors) for tensors in lists]
    yield stand_ins
    for tensors, results in zip(lists, stand_ins, strict=True):
        for x, result in zip(tensors, results, strict=True):
            if x is not result:
                x.copy_(result)


def copy_kind(copies: Tensors) -> int:
    """The dtype of the weights' copies, as `store_copy` takes it."""
    return [torch.bfloat16, torch.float16, torch.float32].index(copies[0].dtype) if copies else -1


@triton.jit
def pointer_at(entry: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """The address in an entry of the table."""
    return tl.multiple_of(tl.load(entry).to(tl.pointer_type(DTYPE)), 16)


@triton.jit
def store_copy(
    entry: tl.tensor, kind: tl.tensor, at: tl.tensor, weight: tl.tensor, inside: tl.tensor
) -> None:
    """The dtype is looked at when the kernel runs, so that it needs to be compiled only once."""
    if kind == 0:
        tl.store(pointer_at(entry, tl.bfloat16) + at, weight.to(tl.bfloat16), inside)
    elif kind == 1:
        tl.store(pointer_at(entry, tl.float16) + at, weight.to(tl.float16), inside)
    elif kind == 2:
        tl.store(pointer_at(entry, tl.float32) + at, weight, inside)
