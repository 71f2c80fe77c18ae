"""An FP8 product that is added to a matrix. cuBLASLt has it, but `torch._scaled_mm` doesn't."""

import ctypes
import functools
from contextlib import ExitStack
from ctypes import byref, c_float, c_int32, c_int64, c_size_t, c_void_p
from typing import Any

import torch
from torch import Tensor

# From cublasLt.h and the headers that it includes.
TYPES = {torch.float32: 0, torch.float8_e4m3fn: 28, torch.float8_e5m2: 29}
COMPUTE_32F, TRANSPOSE_A, A_SCALE, B_SCALE = 68, 3, 17, 18
WORKSPACE_BYTES = 32 << 20


@functools.cache
def library() -> ctypes.CDLL | None:
    """The copy that PyTorch has loaded. None if it was built with that library inside it."""
    try:
        return ctypes.CDLL(f"libcublasLt.so.{str(torch.version.cuda).partition('.')[0]}")
    except OSError:
        return None


def _call(name: str, *arguments: Any) -> None:
    if status := getattr(library(), f"cublasLt{name}")(*arguments):
        raise RuntimeError(f"cublasLt{name} failed with the status {status}.")


def _address(x: Tensor) -> c_void_p:
    return c_void_p(x.data_ptr())


def add_product(total: Tensor, a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor) -> None:
    """total += a bᵀ, for dense matrices. cuBLAS goes by columns, so it is given the transpose."""
    with torch.cuda.device_of(total), ExitStack() as stack:

        def create(kind: str, *arguments: Any) -> c_void_p:
            _call(f"{kind}Create", byref(made := c_void_p()), *arguments)
            stack.callback(_call, f"{kind}Destroy", made)
            return made

        def matrix(x: Tensor) -> tuple[c_void_p, c_void_p]:
            rows, width = map(c_int64, x.shape)
            return _address(x), create("MatrixLayout", TYPES[x.dtype], width, rows, width)

        product = create("MatmulDesc", COMPUTE_32F, TYPES[torch.float32])
        settings = {TRANSPOSE_A: c_int32(1), A_SCALE: _address(b_scale), B_SCALE: _address(a_scale)}
        for key, value in settings.items():
            _call(
                "MatmulDescSetAttribute", product, key, byref(value), c_size_t(ctypes.sizeof(value))
            )
        one, out = byref(c_float(1)), matrix(total)
        workspace = total.new_empty(WORKSPACE_BYTES, dtype=torch.uint8)
        _call(
            "Matmul",
            *(c_void_p(torch.cuda.current_blas_handle()), product),
            *(one, *matrix(b), *matrix(a), one, *out, *out, None),
            *(_address(workspace), c_size_t(WORKSPACE_BYTES)),
            c_void_p(torch.cuda.current_stream().cuda_stream),
        )
