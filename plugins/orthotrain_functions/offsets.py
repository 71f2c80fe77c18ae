"""Shows a kernel that computes its offsets in 32 bits, with no need for 2³¹ values."""

import mmap
from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from orthotrain import Inputs, Measure
from orthotrain.gates import backward, forward, leaf, random_upstream

if TYPE_CHECKING:
    from orthotrain_functions.prepared import PreparedKernel

PAST_32_BITS = "past-32-bits"
START = 2**31  # elements before the first row, so that an offset that wraps stays in the block
SPAN = 3 * 2**30  # from the first row to the last
MAP_NORESERVE = 0x4000  # on a CPU, only the pages that are touched take memory


def rows_far_apart(prepared: "PreparedKernel", function: Any, draw: Inputs) -> Iterator[Measure]:
    """Judge the first call once for each of its matrices, whose last rows then lie past 2³¹."""
    given, precision = prepared.examples[0].make(draw), prepared.examples[0].precisions[0]
    for chosen in (x for x in given.tensors() if x.ndim > 1 and len(x) > 2):
        call = given.map(partial(_copy, chosen))
        outputs = forward(function, call)
        upstream = random_upstream(draw, outputs)
        copies = [x if x is None else x.clone() for x in upstream]
        gradients = list(backward(prepared.op, call, outputs, copies).values())
        yield from prepared.measure(given, precision, [*outputs.values()], upstream, gradients)
        del call, outputs  # before the next block is made


def _copy(chosen: Tensor, x: Tensor) -> Tensor:
    if x is not chosen:
        return leaf(x)
    size = START + SPAN + x.numel()
    if x.is_cuda:
        block = x.new_zeros(size)
    else:
        pages = mmap.mmap(-1, size * x.itemsize, flags=mmap.MAP_PRIVATE | MAP_NORESERVE)
        block = torch.frombuffer(pages, dtype=x.dtype)
    strides = SPAN // (len(x) - 1) // 256 * 256, *x.contiguous().stride()[1:]
    return leaf(x, block.as_strided(x.shape, strides, START).copy_(x.detach()))
