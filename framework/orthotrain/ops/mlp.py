"""A fusion: the merged gate and up projection, the activation, and the down projection."""

from collections.abc import Iterator
from functools import partial

from torch import Tensor
from torch.nn.functional import gelu

from orthotrain.errors import UsageError
from orthotrain.ops.contract import (
    Case,
    Op,
    Parts,
    Property,
    Request,
    Workload,
    expect,
    expect_floats,
    widened,
)
from orthotrain.ops.inputs import Call, Inputs
from orthotrain.ops.low_rank import LowRankSum, checked_base, linear, with_term
from orthotrain.ops.pieces import by_rows
from orthotrain.ops.properties import past_32_bits

# How many projections of the input each activation takes: a gate and up, or up alone.
PROJECTIONS = {"swiglu": 2, "geglu": 2, "relu2": 1}


def mlp(
    x: Tensor,  # (..., width)
    gate_up: Tensor | LowRankSum,  # (2 · hidden, width): the gate's rows, then up's, or up's alone
    down: Tensor | LowRankSum,  # (width, hidden)
    *,
    activation: str = "swiglu",
    ops: Parts,
) -> Tensor:
    """activation(x gateᵀ, x upᵀ) downᵀ.

    swiglu is silu(gate) · up. geglu is gelu(gate) · up, in the tanh approximation that Gemma has.
    relu2 is max(up, 0)², and has no gate.
    """
    projected = linear(x, gate_up)
    if activation == "swiglu":
        hidden = ops.swiglu(*projected.chunk(2, dim=-1))
    elif activation == "geglu":
        gate, up = widened(projected).chunk(2, dim=-1)
        hidden = (gelu(gate, approximate="tanh") * up).to(x.dtype)
    else:
        hidden = widened(projected).relu().square().to(x.dtype)
    return linear(hidden, down)


def check(
    x: Tensor,
    gate_up: Tensor | LowRankSum,
    down: Tensor | LowRankSum,
    *,
    activation: str = "swiglu",
) -> Request:
    if activation not in PROJECTIONS:
        known = ", ".join(PROJECTIONS)
        raise UsageError(f"mlp expects an activation among {known}, but got {activation!r}.")
    gate_up, down = checked_base("mlp", x, gate_up), checked_base("mlp", x, down)
    expect_floats("mlp", {"x": x}, gate_up=gate_up, down=down)
    fits = down.ndim == 2 and down.shape[:1] == x.shape[-1:] and down.numel() > 0
    fits = fits and gate_up.shape == (PROJECTIONS[activation] * down.shape[1], down.shape[0])
    rows = "2 · hidden" if PROJECTIONS[activation] == 2 else "hidden"
    expectation = f"gate_up as ({rows}, width) and down as (width, hidden) for {activation}"
    expect(fits, "mlp", expectation, x=x, gate_up=gate_up, down=down)
    return Request(x.device, x.dtype, width=x.shape[-1])


def _call(
    draw: Inputs,
    *,
    shape: tuple[int, ...],
    hidden: int,
    std: float = 1.0,
    narrow: bool = False,
    rank: int = 0,
    **options: str,
) -> Call:
    width, projections = shape[-1], PROJECTIONS[options.get("activation", "swiglu")]
    gate_up = draw.weight(projections * hidden, width, std=width**-0.5, narrow=narrow)
    down = draw.weight(width, hidden, std=hidden**-0.5, narrow=narrow)
    x = draw.activation(*shape, std=std)
    if not rank:
        return Call(x, gate_up, down, **options)
    both = with_term(draw, gate_up, rank, (0, hidden), (hidden, 2 * hidden))
    return Call(x, both, with_term(draw, down, rank), **options)


def cases() -> Iterator[Case]:
    aligned = partial(_call, shape=(2, 19, 64), hidden=88)
    yield Case("round", aligned)
    yield Case("odd", partial(_call, shape=(3, 23, 41), hidden=67))
    yield Case("one-row", partial(aligned, shape=(64,)))
    yield Case("one-past-a-tile", partial(_call, shape=(129, 65), hidden=129))
    yield Case("saturated-gate", partial(aligned, std=30))
    yield Case("narrow-weights", partial(aligned, narrow=True), precisions=("bf16", "fp16"))
    yield Case("low-rank", partial(aligned, rank=4), varied=True)
    yield Case("hidden-4104", partial(_call, shape=(5, 32), hidden=4104), size="medium")
    yield Case("many-rows", partial(_call, shape=(4099, 32), hidden=40), size="medium")
    # A kernel may keep its own products for wide inputs whose rows are aligned.
    wide = partial(_call, shape=(129, 520), hidden=264)
    yield Case("wide", wide, size="medium")
    yield Case(
        "wide-few-rows", partial(wide, shape=(2, 3, 520), hidden=8), size="medium", varied=True
    )
    yield Case("wide-saturated-gate", partial(wide, shape=(3, 840), std=30), size="medium")
    yield Case("wide-low-rank", partial(wide, rank=40), size="medium")
    yield Case("wide-geglu", partial(wide, shape=(3, 840), activation="geglu"), size="medium")
    yield Case("wide-many-rows", partial(wide, shape=(4099, 840), hidden=2312), size="large")
    relu2 = partial(wide, activation="relu2")
    yield Case("wide-relu2", relu2, size="medium")
    yield Case(
        "wide-relu2-few-rows",
        partial(relu2, shape=(2, 3, 520), hidden=8),
        size="medium",
        varied=True,
    )
    yield Case("wide-relu2-small-values", partial(relu2, shape=(3, 840), std=1e-3), size="medium")
    yield Case("wide-relu2-many-rows", partial(relu2, shape=(4099, 840), hidden=2312), size="large")
    for name in "geglu", "relu2":
        other = partial(aligned, activation=name)
        yield Case(name, other, varied=True)
        yield Case(f"{name}-one-past-a-tile", partial(other, shape=(129, 65), hidden=129))
        yield Case(f"{name}-large-values", partial(other, std=30))  # their cubes overflow fp16
        yield Case(f"{name}-zeros", partial(other, std=0))
        yield Case(f"{name}-hidden-4104", partial(other, shape=(5, 32), hidden=4104), size="medium")


def properties() -> Iterator[Property]:
    yield past_32_bits(partial(_call, shape=(524_289, 64), hidden=4096), baseline="composed")
    wide = partial(_call, shape=(524_289, 512), hidden=4096)
    yield past_32_bits(wide, baseline="composed", name="wide-past-32-bits")


def workloads(device: str) -> Iterator[Workload]:
    on_gpu = (16384, 384, 1024), (16384, 768, 2048)
    for rows, width, hidden in on_gpu if device == "cuda" else ((768, 128, 352), (1024, 384, 1024)):
        make = partial(_call, shape=(rows, width), hidden=hidden)
        yield Workload(f"{rows}x{width}x{hidden}", make, flops=18 * rows * width * hidden)
    for name in "geglu", "relu2":
        flops = 6 * (PROJECTIONS[name] + 1) * rows * width * hidden
        yield Workload(
            f"{rows}x{width}x{hidden}-{name}", partial(make, activation=name), flops=flops
        )


OP = Op(
    name="mlp",
    reference=mlp,
    check=check,
    cases=cases,
    properties=properties,
    later_arguments=("activation",),
    parts=("swiglu",),
    uses_part=lambda part, arguments: "activation" not in arguments,
    pieces=by_rows("x", weight="gate_up"),
    workloads=workloads,
)
