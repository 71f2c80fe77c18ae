"""Muon's update of some matrices of one shape, in place."""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from orthotrain.measures import FP32_EPSILON
from orthotrain.ops import updates
from orthotrain.ops.contract import FLOATS, Case, Exact, Op, Request, Workload, expect
from orthotrain.ops.inputs import Call, Inputs
from orthotrain.ops.updates import Tensors, overwrite

WRITES = "weights", "momenta", "copies"
COEFFICIENTS = 3.4445, -4.7750, 2.0315
LEAST_NORM = 1e-7  # so that a gradient of zeros gives no update


def muon(
    weights: Tensors,  # fp32, each (rows, columns)
    gradients: Tensors,
    momenta: Tensors,
    copies: Tensors = (),  # copies of the weights in `dtype`; empty if forward needs none
    *,
    lr: Tensor,
    divisor: Tensor,  # the gradients are divided by it, to undo the loss scale and to clip
    skip: Tensor,  # a bool; if it is true, nothing changes
    dtype: torch.dtype,  # of Newton-Schulz's matrix products
    momentum: float,
    nesterov: bool,
    weight_decay: float,
    scale: float,  # multiplies the orthogonalised direction
    iterations: int,
    coefficients: tuple[float, float, float],
) -> None:
    """A step of `torch.optim.Muon` on gradients / divisor."""
    gradient = torch.stack(list(gradients)) / divisor
    mean = torch.stack(list(momenta)).lerp(gradient, 1 - momentum)
    direction = gradient.lerp(mean, momentum) if nesterov else mean
    norm = direction.square().sum((1, 2), keepdim=True).sqrt().clamp(min=LEAST_NORM)
    direction = _newton_schulz((direction / norm).to(dtype), iterations, *coefficients)
    for index, weight in enumerate(weights):
        change = weight_decay * weight + scale * direction[index].to(weight.dtype)
        overwrite(skip, weight, weight - lr * change)
        overwrite(skip, momenta[index], mean[index])
        if copies:
            overwrite(skip, copies[index], weight)


def _newton_schulz(x: Tensor, iterations: int, a: float, b: float, c: float) -> Tensor:
    """Each iteration takes every singular value s to a s + b s³ + c s⁵, and so towards 1."""
    if x.shape[1] > x.shape[2]:  # the transpose has the smaller Gram matrix
        return _newton_schulz(x.mT, iterations, a, b, c).mT
    for _ in range(iterations):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


def check(
    weights: Tensors,
    gradients: Tensors,
    momenta: Tensors,
    copies: Tensors = (),
    *,
    lr: Tensor,
    divisor: Tensor,
    skip: Tensor,
    dtype: torch.dtype,
    **settings: Any,
) -> Request:
    alike = {"gradients": gradients, "momenta": momenta}
    numbers = {"lr": lr, "divisor": divisor, "skip": skip}
    updates.expect_update("muon", weights, alike, copies, numbers)
    first = weights[0]
    for weight in weights:
        fits = weight.ndim == 2 and weight.shape == first.shape and weight.numel() > 0
        expect(fits, "muon", "matrices of one shape", first=first, other=weight)
    fits = dtype in FLOATS and all(copy.dtype == dtype for copy in copies)
    expect(fits, "muon", f"a float dtype, here {dtype}, and copies in it", copy=(*copies, first)[0])
    return Request(first.device, dtype)


def floors(exact: Exact) -> dict[str, float]:
    """Allow for rounding the momenta and weights in fp32, and the direction in each iteration.

    A kernel may round each of the polynomial's terms, which are larger than their sum by their
    coefficients. The allowance also covers fp32 sums in any order.
    """
    given = exact.arguments
    sums = max(given["weights"][0].shape) ** 0.5 + sum(map(abs, given["coefficients"]))
    terms = max(1.0, math.hypot(*given["coefficients"]) / 2)  # each is off by half an epsilon
    roundings = given["iterations"] * (terms * exact.epsilon + sums * FP32_EPSILON)
    return updates.floors(
        WRITES, exact, lambda argument: 8 * FP32_EPSILON if argument == "momenta" else roundings
    )


def _call(
    draw: Inputs,
    *,
    shape: tuple[int, int],
    count: int = 2,
    size: float = 1.0,  # the first gradient's size after the division; later ones are larger
    divisor: float = 2.5,
    skip: bool = False,
    copies: bool = True,
    **settings: Any,
) -> Call:
    """A call whose learning rate is large, so that the weights' rounding can't hide a fault."""
    weights = [draw.normal(*shape, std=0.05) for _ in range(count)]
    sizes = [size * (1 + 9 * index) for index in range(count)]
    usual = {"momentum": 0.95, "nesterov": True, "weight_decay": 1.0, "iterations": 5}
    return Call(
        weights,
        [draw.normal(*shape, std=torch.inf if skip else one * divisor) for one in sizes],
        [draw.normal(*shape, std=one / 8) for one in sizes],
        updates.draw_copies(draw, weights) if copies else [],
        **updates.draw_numbers(draw, 0.1, divisor, skip),
        dtype=draw.dtype,
        **usual | {"scale": 0.2 * max(shape) ** 0.5, "coefficients": COEFFICIENTS} | settings,
    )


def _idle(draw: Inputs) -> Call:
    """A gradient of zeros, as an unused expert's is. Its momentum and its weight still move."""
    call = _call(draw, shape=(19, 41))
    call.args[1][0][:], call.args[1][1][1:] = 0, 0
    return call


def cases() -> Iterator[Case]:
    wide, fp32 = partial(_call, shape=(19, 41)), ("fp32",)
    yield Case("wide", wide)
    yield Case("tall", partial(_call, shape=(67, 23), count=3))
    yield Case("square", partial(_call, shape=(64, 64), count=1))
    yield Case("one-past-a-tile", partial(_call, shape=(129, 257), count=1))
    yield Case("one-row", partial(_call, shape=(1, 33)))
    yield Case("skipped", partial(wide, skip=True))
    yield Case("faint-gradients", partial(wide, size=1e-7))
    yield Case("large-gradients", partial(wide, size=1e5, divisor=2.0**17, copies=False))
    yield Case("zero-gradients", partial(wide, size=0.0))
    yield Case("idle-matrix", _idle, precisions=fp32)
    yield Case("many-matrices", partial(_call, shape=(4, 3), count=35), precisions=fp32)
    other = {"momentum": 0.5, "nesterov": False, "iterations": 2, "coefficients": (2.0, -1.5, 0.5)}
    yield Case("other-settings", partial(wide, **other), precisions=fp32)
    yield Case("several-tiles", partial(_call, shape=(648, 392)), size="medium")
    yield Case("several-tiles-wide", partial(_call, shape=(384, 1024)), size="medium")
    for name, shape in {"long-and-tall": (1560, 520), "long-and-wide": (512, 2048)}.items():
        yield Case(name, partial(_call, shape=shape), size="large")


def workloads(device: str) -> Iterator[Workload]:
    """On a GPU, the four shapes together are the 48 matrices of `125m`."""
    width, hidden, count = (768, 2048, 12) if device == "cuda" else (128, 352, 4)
    for shape in (3 * width, width), (width, width), (2 * hidden, width), (width, hidden):
        # Two of an iteration's three products are symmetric, so half of each is enough.
        flops = 5 * count * min(shape) ** 2 * (3 * max(shape) + min(shape))
        make = partial(_call, shape=shape, count=count, divisor=1.0, copies=False)
        yield Workload(f"{count}x{shape[0]}x{shape[1]}", make, flops=flops)


OP = Op(
    name="muon",
    reference=muon,
    writes=WRITES,
    check=check,
    cases=cases,
    floors=floors,
    limits=partial(updates.fresh_copies, WRITES),
    workloads=workloads,
)
