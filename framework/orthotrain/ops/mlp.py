"""A fusion: the merged gate and up projection, SwiGLU, and the down projection."""

from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING

from torch import Tensor
from torch.nn.functional import linear

from orthotrain.ops.contract import Case, Op, Request, Workload, expect, expect_floats
from orthotrain.ops.inputs import Call, Inputs

if TYPE_CHECKING:
    from orthotrain.registry import Ops


def mlp(
    x: Tensor,  # (..., width)
    gate_up: Tensor,  # (2 · hidden, width): the gate's rows, then up's
    down: Tensor,  # (width, hidden)
    *,
    ops: "Ops",
) -> Tensor:
    """swiglu(x gateᵀ, x upᵀ) downᵀ."""
    gate, up = linear(x, gate_up.to(x.dtype)).chunk(2, dim=-1)
    return linear(ops.swiglu(gate, up), down.to(x.dtype))


def check(x: Tensor, gate_up: Tensor, down: Tensor) -> Request:
    expect_floats("mlp", {"x": x}, gate_up=gate_up, down=down)
    fits = down.ndim == 2 and down.shape[:1] == x.shape[-1:] and down.numel() > 0
    fits = fits and gate_up.shape == (2 * down.shape[1], down.shape[0])
    expectation = "gate_up as (2 · hidden, width) and down as (width, hidden)"
    expect(fits, "mlp", expectation, x=x, gate_up=gate_up, down=down)
    return Request(x.device, x.dtype, width=x.shape[-1])


def _call(draw: Inputs, *, shape: tuple[int, ...], hidden: int) -> Call:
    width = shape[-1]
    gate_up = draw.weight(2 * hidden, width, std=width**-0.5)
    return Call(draw.activation(*shape), gate_up, draw.weight(width, hidden, std=hidden**-0.5))


def cases() -> Iterator[Case]:
    yield Case("odd", partial(_call, shape=(3, 23, 40), hidden=67))


def workloads(device: str) -> Iterator[Workload]:
    on_gpu = (16384, 384, 1024), (16384, 768, 2048)
    for rows, width, hidden in on_gpu if device == "cuda" else ((768, 128, 352), (1024, 384, 1024)):
        make = partial(_call, shape=(rows, width), hidden=hidden)
        yield Workload(f"{rows}x{width}x{hidden}", make, flops=18 * rows * width * hidden)


OP = Op(name="mlp", reference=mlp, check=check, cases=cases, parts=("swiglu",), workloads=workloads)
