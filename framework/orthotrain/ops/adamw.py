"""AdamW's update of some parameters, in place."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from orthotrain.errors import UsageError
from orthotrain.measures import FP32_EPSILON
from orthotrain.ops import updates
from orthotrain.ops.contract import Case, Exact, Op, Request, Workload
from orthotrain.ops.inputs import Call, Inputs
from orthotrain.ops.pieces import Piece, tiles
from orthotrain.ops.updates import Tensors, overwrite

WRITES = "weights", "means", "squares", "copies"


def adamw(
    weights: Tensors,  # fp32, of any shapes
    gradients: Tensors,
    means: Tensors,  # the running means of the gradients
    squares: Tensors,  # the running means of the squared gradients
    steps: Tensors,  # for each weight, the number of this update, counted from 1
    copies: Tensors = (),  # 16-bit copies of the weights; empty if forward needs none
    *,
    lr: Tensor,
    divisor: Tensor,  # the gradients are divided by it, to undo the loss scale and to clip
    skip: Tensor,  # a bool; if it is true, nothing changes
    beta1: float,
    beta2: float,
    eps: float,
    weight_decay: float,
) -> None:
    """A step of `torch.optim.AdamW` on gradients / divisor."""
    for index, weight in enumerate(weights):
        gradient, step = gradients[index] / divisor, steps[index].to(weight.dtype)
        mean = means[index].lerp(gradient, 1 - beta1)
        square = beta2 * squares[index] + (1 - beta2) * gradient * gradient
        spread = square.sqrt() / (1 - beta2**step).sqrt() + eps
        decayed = weight - lr * weight_decay * weight
        overwrite(skip, weight, decayed - lr / (1 - beta1**step) * mean / spread)
        overwrite(skip, means[index], mean)
        overwrite(skip, squares[index], square)
        if copies:
            overwrite(skip, copies[index], weight)


def check(
    weights: Tensors,
    gradients: Tensors,
    means: Tensors,
    squares: Tensors,
    steps: Tensors,
    copies: Tensors = (),
    *,
    lr: Tensor,
    divisor: Tensor,
    skip: Tensor,
    beta1: float,
    beta2: float,
    eps: float,
    weight_decay: float,
) -> Request:
    numbers = {f"steps[{index}]": step for index, step in enumerate(steps)}
    numbers |= {"lr": lr, "divisor": divisor, "skip": skip}
    alike = {"gradients": gradients, "means": means, "squares": squares}
    updates.expect_update("adamw", weights, alike, copies, numbers)
    if len(steps) != len(weights) or not (0 <= beta1 < 1 and 0 <= beta2 < 1):
        raise UsageError(
            "adamw expects a step for each weight, and betas of at least 0 and below 1, but got "
            f"{len(steps)} steps for {len(weights)} weights, and the betas {beta1} and {beta2}."
        )
    return Request(weights[0].device, (copies or weights)[0].dtype)


def floors(exact: Exact) -> dict[str, float]:
    """Allow a few fp32 roundings of each term, whatever the run's precision.

    A kernel may round a beta to fp32 before it takes 1 - beta, which magnifies that rounding.
    """
    magnified = 1 / (1 - exact.arguments["beta1"]) + 1 / (1 - exact.arguments["beta2"])
    return updates.floors(WRITES, exact, lambda _: (8 + magnified) * FP32_EPSILON)


def pieces(arguments: Mapping[str, Any], elements: int) -> Iterator[Piece]:
    """Split a call into tiles if it has one parameter, as the call for a large one does."""
    weights = arguments["weights"]
    for region in tiles(weights[0].shape, elements) if len(weights) == 1 else [()]:
        yield Piece(region, {f"{name}[0]": region for name in (*WRITES, "gradients")})


def _call(
    draw: Inputs,
    *,
    shapes: Sequence[tuple[int, ...]],
    step: int = 3,
    size: float = 1.0,  # the gradients' size after the division
    divisor: float = 2.5,
    skip: bool = False,
    copies: bool = True,
    **settings: float,
) -> Call:
    """A call whose learning rate is large, so that the weights' rounding can't hide a fault."""
    weights = [draw.normal(*shape, std=0.2) for shape in shapes]
    past = size if step > 1 else 0.0
    return Call(
        weights,
        [draw.normal(*shape, std=torch.inf if skip else size * divisor) for shape in shapes],
        [draw.normal(*shape, std=past / 4) for shape in shapes],
        [draw.normal(*shape, mean=past / 2, std=past / 10).square() for shape in shapes],
        [
            torch.tensor(float(step + n * (step > 1)), device=draw.device)
            for n in range(len(shapes))
        ],
        updates.draw_copies(draw, weights) if copies else [],
        **updates.draw_numbers(draw, 0.1, divisor, skip),
        **{"beta1": 0.9, "beta2": 0.99, "eps": 1e-8, "weight_decay": 0.3} | settings,
    )


def _idle(draw: Inputs) -> Call:
    """Zero gradients, as an embedding's unused rows have. Their moments and weights still move."""
    call = _call(draw, shapes=[(67, 128), (67,)])
    call.args[1][0][1:], call.args[1][1][:] = 0, 0
    return call


def cases() -> Iterator[Case]:
    odd, fp32 = partial(_call, shapes=[(19, 41), (67,), (3, 5, 7)]), ("fp32",)
    yield Case("odd", odd)
    yield Case("one-matrix", partial(_call, shapes=[(64, 128)]))
    yield Case("one-past-a-tile", partial(_call, shapes=[(4097,), (1,), (8192,), (2049,)]))
    yield Case("empty-and-scalar", partial(_call, shapes=[(0, 8), (), (5,), (0,)]))
    yield Case("skipped", partial(odd, skip=True))
    yield Case("many-tensors", partial(_call, shapes=[(n,) for n in range(1, 36)]), precisions=fp32)
    yield Case("first-step", partial(odd, step=1, beta2=0.999), precisions=fp32)
    yield Case("late-step", partial(odd, step=100_000), precisions=fp32)
    yield Case("no-momentum", partial(odd, beta1=0.0, beta2=0.0, weight_decay=0.0), precisions=fp32)
    yield Case("faint-gradients", partial(odd, size=1e-8), precisions=fp32)  # where eps counts
    yield Case("zero-gradients", partial(odd, step=1, size=0.0), precisions=fp32)
    yield Case("idle-rows", _idle, precisions=fp32)
    yield Case("loss-scale", partial(odd, divisor=2.0**17, copies=False), precisions=("fp16",))
    yield Case("large", partial(_call, shapes=[(1031, 1025), (257, 129)]), size="medium")


def workloads(device: str) -> Iterator[Workload]:
    width, hidden, layers = (768, 2048, 4) if device == "cuda" else (128, 352, 4)
    shapes = [(3 * width, width), (width, width), (2 * hidden, width), (width, hidden)] * layers
    elements = sum(rows * columns for rows, columns in shapes)
    # Each element has seven fp32 reads and writes, and on a GPU a 16-bit write.
    moved = elements * (15 if device == "cuda" else 7)
    yield Workload(
        f"{layers}-layers-of-{width}",
        partial(_call, shapes=shapes, divisor=1.0),
        elements_moved=moved,
    )


OP = Op(
    name="adamw",
    reference=adamw,
    writes=WRITES,
    check=check,
    cases=cases,
    floors=floors,
    limits=partial(updates.fresh_copies, WRITES),
    pieces=pieces,
    workloads=workloads,
)
