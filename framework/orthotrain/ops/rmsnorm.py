"""RMSNorm over the last axis."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from orthotrain.ops.contract import Case, Op, Request, Workload, expect, expect_floats, widened
from orthotrain.ops.inputs import Call, Inputs


def rmsnorm(x: Tensor, weight: Tensor, bias: Tensor | None = None, *, eps: float = 1e-5) -> Tensor:
    """x / √(mean(x²) + eps) · weight + bias."""
    wide = widened(x)
    y = wide * torch.rsqrt((wide * wide).mean(-1, keepdim=True) + eps) * weight
    return (y if bias is None else y + bias).to(x.dtype)


def check(x: Tensor, weight: Tensor, bias: Tensor | None = None, *, eps: float = 1e-5) -> Request:
    expect_floats("rmsnorm", {"x": x}, weight=weight, bias=bias)
    fits = weight.ndim == 1 and weight.shape == x.shape[-1:] and weight.numel() > 0
    fits = fits and (bias is None or bias.shape == weight.shape)
    expect(fits, "rmsnorm", "a weight and bias for each channel", x=x, weight=weight, bias=bias)
    return Request(x.device, x.dtype, width=x.shape[-1])


def _call(draw: Inputs, *, shape: tuple[int, ...]) -> Call:
    return Call(draw.activation(*shape), draw.weight(shape[-1], mean=1, std=0.2))


def cases() -> Iterator[Case]:
    yield Case("odd", partial(_call, shape=(3, 5, 67)))


def workloads(device: str) -> Iterator[Workload]:
    on_gpu = (16384, 768), (8192, 4096), (32768, 4096)
    for rows, width in on_gpu if device == "cuda" else ((768, 128), (1024, 768), (1024, 4096)):
        make = partial(_call, shape=(rows, width))
        yield Workload(f"{rows}x{width}", make, elements_moved=5 * rows * width)


OP = Op(name="rmsnorm", reference=rmsnorm, check=check, cases=cases, workloads=workloads)
