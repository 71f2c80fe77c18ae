"""A process's tensors on disk: their raw bytes in one file, and where each starts in an index."""

from __future__ import annotations

import ctypes
import json
import sys
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

SKETCH_SIZE = 256


def is_dtensor(x: Tensor) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(x, module.DTensor)


def gathered(x: Any) -> Tensor:
    """The whole tensor, dense and on the CPU. For a DTensor, every rank must call this."""
    x = x.detach()
    whole: Tensor = x.full_tensor() if is_dtensor(x) else x
    whole = whole.to_dense().cpu().resolve_conj().contiguous()
    if whole.is_quantized or (whole.numel() and not whole.data_ptr()):
        raise TypeError(f"a {type(x).__name__} of {x.dtype} has no plain values to keep")
    return whole


def assign(x: Any, value: Tensor) -> None:
    value = value.to(x.device, x.dtype)
    if is_dtensor(x):
        distribute = sys.modules["torch.distributed.tensor"].distribute_tensor
        value = distribute(value, x.device_mesh, x.placements, src_data_rank=None)
    x.detach().copy_(value)


def sketch(x: Tensor) -> Tensor:
    """A few evenly spaced values, which are enough to tell whether two ranks hold one tensor."""
    return x.flatten()[:: (x.numel() // SKETCH_SIZE) | 1].contiguous()


class TensorWriter:
    def __init__(self, folder: Path) -> None:
        self.file = (folder / "tensors.bin").open("xb")
        self.index: dict[str, dict[str, Any]] = {}

    def write(self, key: str, x: Tensor) -> None:
        dtype = str(x.dtype).removeprefix("torch.")
        self.index[key] = {"dtype": dtype, "shape": list(x.shape), "offset": self.file.tell()}
        self.file.write(_memory(x))
        self.file.flush()


class TensorReader:
    def __init__(self, folder: Path) -> None:
        self.path = folder / "tensors.bin"
        self.facts = json.loads((folder / "index.json").read_bytes())
        self.index: dict[str, dict[str, Any]] = self.facts["tensors"]

    def read(self, key: str) -> Tensor:
        entry = self.index[key]
        x = torch.empty(entry["shape"], dtype=getattr(torch, entry["dtype"]), device="cpu")
        with self.path.open("rb") as file:
            file.seek(entry["offset"])
            if file.readinto(_memory(x)) != x.nbytes:
                raise EOFError(f"{self.path} is cut short")
        return x

    def shapes(self, kind: str) -> dict[str, list[int]]:
        """The shape of each `weight` or `buffer` at the start, in the model's order."""
        prefix = f"0/{kind}/"
        return {k[len(prefix) :]: x["shape"] for k, x in self.index.items() if k.startswith(prefix)}


def _memory(x: Tensor) -> Any:
    """Without a copy, and without NumPy, which the program's Python may lack."""
    return (ctypes.c_char * x.nbytes).from_address(x.data_ptr()) if x.numel() else bytearray()
