"""Passes tensors to the C kernels. The structures mirror common.h."""

from ctypes import Structure, c_double, c_float, c_int64, c_uint32, c_void_p
from typing import Any

import torch
from torch import Tensor

from orthotrain import Declined, DropoutKey, drop_threshold, keep_scale
from orthotrain_cpu import building


class Heads(Structure):
    _fields_ = (("data", c_void_p), ("batch", c_int64), ("head", c_int64), ("token", c_int64))


class Mask(Structure):
    _fields_ = (("key", c_void_p), ("site", c_int64), ("threshold", c_uint32), ("scale", c_float))


def call(kernel: str, *arguments: Tensor | Structure | int | float | None) -> None:
    """Run a kernel on PyTorch's threads. A tensor goes as a pointer, so it must be contiguous."""
    library = building.library()
    if isinstance(library, str):  # under torch.compile, `declines` wasn't asked first
        raise Declined(f"The `native` implementations can't run here: {library}.")
    getattr(library, kernel)(torch.get_num_threads(), *map(_to_c, arguments))


def by_head(x: Tensor) -> Heads:
    """(batch, heads, tokens, dim) with a last stride of 1. The caller keeps `x` alive."""
    return Heads(_address(x), *x.stride()[:3])


def dense_rows(x: Tensor) -> Tensor:
    return x if x.stride(-1) == 1 else x.contiguous()


def mask(key: Tensor | None, site: int, p: float) -> Mask:
    return Mask(None if key is None else key.data_ptr(), site, drop_threshold(p), keep_scale(p))


def key_arguments(key: DropoutKey | None, p: float) -> tuple[Tensor | None, int, float]:
    """The key as the arguments that a custom op can take, and later pass to `mask`."""
    return (key.tensor(torch.device("cpu")), key.site, p) if key and p > 0 else (None, 0, 0.0)


def _address(x: Tensor) -> int:
    if x.dtype != torch.float32 or not x.is_cpu:
        raise Declined(f"`native` takes float32 on the CPU, not {x.dtype} on {x.device}.")
    return x.data_ptr()


def _to_c(value: Tensor | Structure | int | float | None) -> Any:
    if value is None:
        return c_void_p()
    if isinstance(value, int):
        return c_int64(value)
    if isinstance(value, float):
        return c_double(value)
    return value if isinstance(value, Structure) else c_void_p(_address(value))
