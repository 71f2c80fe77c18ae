"""RMSNorm over the last axis."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from orthotrain import tolerances
from orthotrain.measures import Measure, largest, value_range
from orthotrain.ops.contract import (
    Case,
    Exact,
    Op,
    Property,
    Request,
    Workload,
    expect,
    expect_floats,
    widened,
)
from orthotrain.ops.inputs import Call, Inputs
from orthotrain.ops.pieces import by_rows
from orthotrain.ops.properties import past_32_bits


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


def limits(exact: Exact, got: Mapping[str, Tensor]) -> Iterator[Measure]:
    x, weight, bias, _ = exact.arguments.values()
    bound = tolerances.rmsnorm_forward(
        value_range(x),
        value_range(weight),
        len(weight),
        (0, 0) if bias is None else value_range(bias),
        input_dtype=exact.dtype,
        compute_dtype=torch.float32,
        output_dtype=exact.dtype,
    )
    want = exact.tensors["output"]  # the bound is both atol and rtol, since |x / rms| can exceed 1
    yield Measure("output, analytic", largest((got["output"] - want) / (1 + want.abs())), bound)


def _call(
    draw: Inputs,
    *,
    shape: tuple[int, ...] = (3, 5, 64),
    mean: float = 0.0,
    std: float = 1.0,
    biased: bool = False,
    narrow: bool = False,
    **options: Any,
) -> Call:
    weight = draw.weight(shape[-1], mean=1, std=0.2, narrow=narrow)
    bias = [draw.weight(shape[-1], narrow=narrow)] if biased else []
    return Call(draw.activation(*shape, mean=mean, std=std), weight, *bias, **options)


def _signed_weights(draw: Inputs) -> Call:
    """Some weights are 0, which breaks a backward that divides by them to recover x."""
    weight = draw.weight(64)
    weight.detach()[::5] = 0
    return Call(draw.activation(3, 5, 64), weight)


def cases() -> Iterator[Case]:
    yield Case("odd", partial(_call, shape=(3, 5, 67)))
    yield Case("bias", partial(_call, biased=True), varied=True)
    yield Case("round", partial(_call, shape=(2, 16, 128)))
    yield Case("one-row", partial(_call, shape=(131,)))
    yield Case("heads", partial(_call, shape=(2, 3, 7, 16)))
    yield Case("one-past-a-tile", partial(_call, shape=(33, 129), mean=5))
    yield Case("eps", partial(_call, eps=0.5))
    yield Case("small-values", partial(_call, std=2e-3))  # where the default eps matters
    yield Case("large-values", partial(_call, std=300))  # their squares overflow fp16
    yield Case("zeros", partial(_call, std=0))
    yield Case("signed-weights", _signed_weights)
    narrow = partial(_call, biased=True, narrow=True)
    yield Case("narrow-weights", narrow, precisions=("bf16", "fp16"))
    for width in 768, 1025, 4097, 16385:
        yield Case(f"width-{width}", partial(_call, shape=(5, width), mean=2), size="medium")
    yield Case("many-rows", partial(_call, shape=(8195, 32), biased=True), size="medium")


def properties() -> Iterator[Property]:
    yield past_32_bits(partial(_call, shape=(524_289, 4096)), baseline="composed")


def workloads(device: str) -> Iterator[Workload]:
    on_gpu = (16384, 768), (8192, 4096), (32768, 4096)
    for rows, width in on_gpu if device == "cuda" else ((768, 128), (1024, 768), (1024, 4096)):
        make = partial(_call, shape=(rows, width))
        yield Workload(f"{rows}x{width}", make, elements_moved=5 * rows * width)


OP = Op(
    name="rmsnorm",
    reference=rmsnorm,
    check=check,
    cases=cases,
    properties=properties,
    limits=limits,
    pieces=by_rows("x"),
    workloads=workloads,
)
