"""The gated activation of a Llama MLP."""

from collections.abc import Iterator
from functools import partial

from torch import Tensor
from torch.nn.functional import silu

from orthotrain.ops.contract import Case, Op, Request, Workload, expect, expect_floats, widened
from orthotrain.ops.inputs import Call, Inputs


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """silu(gate) · up, element by element."""
    return (silu(widened(gate)) * widened(up)).to(gate.dtype)


def check(gate: Tensor, up: Tensor) -> Request:
    expect_floats("swiglu", {"gate": gate, "up": up})
    fits = gate.shape == up.shape and gate.ndim > 0
    expect(fits, "swiglu", "gate and up of one shape, with at least one axis", gate=gate, up=up)
    return Request(gate.device, gate.dtype, width=gate.shape[-1])


def _call(draw: Inputs, *, shape: tuple[int, ...]) -> Call:
    return Call(draw.activation(*shape), draw.activation(*shape))


def cases() -> Iterator[Case]:
    yield Case("odd", partial(_call, shape=(3, 5, 67)))


def workloads(device: str) -> Iterator[Workload]:
    on_gpu = (16384, 1024), (16384, 2048), (16384, 11008)
    for rows, width in on_gpu if device == "cuda" else ((768, 352), (1024, 2048)):
        make = partial(_call, shape=(rows, width))
        yield Workload(f"{rows}x{width}", make, elements_moved=8 * rows * width)


OP = Op(name="swiglu", reference=swiglu, check=check, cases=cases, workloads=workloads)
