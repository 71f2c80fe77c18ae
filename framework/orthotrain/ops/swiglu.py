"""The gated activation of a Llama MLP."""

from collections.abc import Iterator
from functools import partial

from torch import Tensor
from torch.nn.functional import silu

from orthotrain.ops.contract import (
    Case,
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


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """silu(gate) · up, element by element."""
    return (silu(widened(gate)) * widened(up)).to(gate.dtype)


def check(gate: Tensor, up: Tensor) -> Request:
    expect_floats("swiglu", {"gate": gate, "up": up})
    fits = gate.shape == up.shape and gate.ndim > 0
    expect(fits, "swiglu", "gate and up of one shape, with at least one axis", gate=gate, up=up)
    return Request(gate.device, gate.dtype, width=gate.shape[-1])


def _call(draw: Inputs, *, shape: tuple[int, ...], std: float = 1.0, up_std: float = 1.0) -> Call:
    return Call(draw.activation(*shape, std=std), draw.activation(*shape, std=up_std))


def cases() -> Iterator[Case]:
    yield Case("odd", partial(_call, shape=(3, 5, 67)))
    yield Case("round", partial(_call, shape=(2, 16, 128)), varied=True)
    yield Case("one-row", partial(_call, shape=(131,)))
    yield Case("one-past-a-tile", partial(_call, shape=(5, 1025)))
    yield Case("wide-gate", partial(_call, shape=(5, 64), std=6))
    yield Case("saturated-gate", partial(_call, shape=(5, 64), std=100))  # exp() overflows
    yield Case("large-up", partial(_call, shape=(5, 64), up_std=100))
    yield Case("zero-gate", partial(_call, shape=(5, 64), std=0))
    yield Case("width-16385", partial(_call, shape=(3, 16385)), size="medium")
    yield Case("many-rows", partial(_call, shape=(8195, 32)), size="medium")


def properties() -> Iterator[Property]:
    yield past_32_bits(partial(_call, shape=(524_289, 4096)), baseline="composed")


def workloads(device: str) -> Iterator[Workload]:
    on_gpu = (16384, 1024), (16384, 2048), (16384, 11008)
    for rows, width in on_gpu if device == "cuda" else ((768, 352), (1024, 2048)):
        make = partial(_call, shape=(rows, width))
        yield Workload(f"{rows}x{width}", make, elements_moved=8 * rows * width)


OP = Op(
    name="swiglu",
    reference=swiglu,
    check=check,
    cases=cases,
    properties=properties,
    pieces=by_rows("gate", "up"),
    workloads=workloads,
)
