"""The kernel as a custom op, so that autograd and torch.compile can use it."""

import ctypes
from typing import Any

import torch
from torch import Tensor

from orthotrain import DropoutKey, drop_threshold, keep_scale
from orthotrain_cuda.building import library

_DTYPES = torch.float32, torch.float16, torch.bfloat16  # in the order that dropout.cu numbers them


@torch.library.custom_op("orthotrain_cuda::dropout", mutates_args=(), device_types="cuda")
def _dropout(x: Tensor, key: Tensor, site: int, p: float) -> Tensor:
    x, key, y = x.contiguous(), key.contiguous(), x.new_empty(x.shape)
    if x.numel() == 0:
        return y
    launch = library(torch.cuda.get_device_capability(x.device)).orthotrain_dropout
    launch.restype = ctypes.c_char_p
    with torch.cuda.device(x.device):
        error = launch(
            ctypes.c_void_p(x.data_ptr()),
            ctypes.c_void_p(y.data_ptr()),
            ctypes.c_void_p(key.data_ptr()),
            ctypes.c_uint64(x.shape[:1].numel()),
            ctypes.c_uint64(x.shape[1:].numel()),
            ctypes.c_uint32(site),
            ctypes.c_uint32(drop_threshold(p)),
            ctypes.c_float(keep_scale(p)),
            ctypes.c_int(_DTYPES.index(x.dtype)),
            ctypes.c_int(x.device.index),
            ctypes.c_void_p(torch.cuda.current_stream().cuda_stream),
        )
    if error:
        raise RuntimeError(f"ops.dropout=cuda couldn't launch: {error.decode()}.")
    return y


@_dropout.register_fake
def _(x: Tensor, key: Tensor, site: int, p: float) -> Tensor:
    return x.new_empty(x.shape)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, key, ctx.site, ctx.p = inputs
    ctx.save_for_backward(key)


def _differentiate(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
    return _dropout(grad, *ctx.saved_tensors, ctx.site, ctx.p), None, None, None


_dropout.register_autograd(_differentiate, setup_context=_save)


def dropout(x: Tensor, *, p: float, key: DropoutKey | None = None) -> Tensor:
    """Dropout. It has no `mask` or other later arguments, so calls that use them are declined."""
    if p == 0 or key is None:
        return x
    y: Tensor = _dropout(x, key.tensor(x.device), key.site, p)
    return y
