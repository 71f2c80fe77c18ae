"""Describes the data that a module is called on, so that `compare` can tell other samples."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from .tensors import is_dtensor

# Arguments that come with the samples, and may differ where the samples don't.
_BESIDE_THE_DATA = re.compile("mask|position|label|target|type_ids|length|seq_?len|num_items")


def tensors_in(value: Any, name: str = "") -> Iterator[tuple[str, Tensor]]:
    if isinstance(value, Tensor):
        yield name, value
    elif isinstance(value, Mapping):
        for key, item in value.items():
            yield from tensors_in(item, str(key))
    elif isinstance(value, (list, tuple)):
        for item in value:
            yield from tensors_in(item, name)
    elif dataclasses.is_dataclass(value):
        yield from tensors_in(getattr(value, "__dict__", {}))


def data_in(arguments: Any) -> Tensor | None:
    """A call's first tensor, unless that was computed from weights or only counts positions."""
    named = tensors_in(arguments)
    x = next((x for name, x in named if x.ndim and not _BESIDE_THE_DATA.search(name)), None)
    if x is None or x.grad_fn or isinstance(x, torch.nn.Parameter) or not x.numel():
        return None
    if is_dtensor(x) or x.is_nested or x.layout != torch.strided or x.is_complex():
        return None
    if not x.is_floating_point() and (x == torch.arange(x.shape[-1], device=x.device)).all():
        return None
    return x.detach()


def describe(x: Tensor) -> dict[str, Any]:
    """Integers are kept whole. Floats are counted by their value in bf16, but for zeros."""
    x = x.cpu()
    if not x.is_floating_point():
        return {"tokens": x.long().reshape(-1, x.shape[-1] if x.ndim > 1 else 1).tolist()}
    bits = x.bfloat16().contiguous().view(torch.int16).long()
    levels = torch.where(bits < 0, -(bits & 0x7FFF), bits)  # neighbouring values differ by 1
    values, counts = levels[levels != 0].unique(return_counts=True)
    width = x.shape[-1] if x.ndim > 1 else 1
    places = torch.arange(1, width + 1, device="cpu") ** 2 % 65521
    rows = (levels.reshape(-1, width) * places).sum(-1) % 65521
    return {
        "counts": torch.stack([values, counts], dim=1).tolist(),
        "width": width,
        "checksum": int((rows**3 % 65521).sum()),  # of the rows, in any order
    }
