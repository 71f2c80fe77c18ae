"""What the contracts of the optimizers' update ops have in common."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from orthotrain.errors import UsageError
from orthotrain.measures import FP32_EPSILON, Measure, largest
from orthotrain.ops.contract import Exact, expect
from orthotrain.ops.inputs import Inputs

Tensors = Sequence[Tensor]


def overwrite(skip: Tensor, x: Tensor, values: Tensor) -> None:
    """Write `values` into `x`, unless the step is skipped. It never waits for the device."""
    x.copy_(torch.where(skip, x, values))


def expect_update(
    op: str,
    weights: Tensors,
    alike: Mapping[str, Tensors],
    copies: Tensors,
    numbers: Mapping[str, Tensor],
) -> None:
    """Require each list in `alike` to match the weights, and `numbers` to be scalar tensors."""
    lengths = {name: len(tensors) for name, tensors in {"weights": weights, **alike}.items()}
    if len(set(lengths.values())) > 1 or not weights or len(copies) not in (0, len(weights)):
        got = ", ".join(f"{n} {name}" for name, n in (lengths | {"copies": len(copies)}).items())
        raise UsageError(f"{op} expects lists of one length, or no copies, but got {got}.")
    first = weights[0]
    expect(first.dtype in (torch.float32, torch.float64), op, "fp32 or fp64 weights", weight=first)
    for name, tensors in {"weights": weights, **alike, "copies": copies}.items():
        dtype = copies[0].dtype if copies and name == "copies" else first.dtype
        for weight, x in zip(weights, tensors, strict=False):
            if (x.shape, x.dtype, x.device) != (weight.shape, dtype, first.device):
                expectation = f"{name} of one dtype, on the weights' device and in their shapes"
                expect(False, op, expectation, weight=weight, **{name: x})
    for name, x in numbers.items():
        dtypes = (torch.bool,) if name == "skip" else (torch.float32, first.dtype)
        if x.ndim or x.device != first.device or x.dtype not in dtypes:
            kind = "bool" if name == "skip" else "fp32 number"
            expect(False, op, f"{name} as one {kind} on the weights' device", **{name: x})


def draw_numbers(draw: Inputs, lr: float, divisor: float, skip: bool) -> dict[str, Tensor]:
    values = {"lr": lr, "divisor": divisor, "skip": skip}
    return {name: torch.tensor(value, device=draw.device) for name, value in values.items()}


def draw_copies(draw: Inputs, weights: Tensors) -> list[Tensor]:
    """The weights' 16-bit copies. There are none in fp32, where forward casts nothing."""
    return [weight.to(draw.dtype) for weight in weights if draw.dtype.itemsize == 2]


def _outputs_by_argument(exact: Exact, writes: Sequence[str]) -> dict[str, list[str]]:
    """The names of the outputs that each overwritten list becomes."""
    names = iter(exact.tensors)
    return {argument: [next(names) for _ in exact.arguments[argument]] for argument in writes}


def floors(
    writes: Sequence[str], exact: Exact, of_change: Callable[[str], float]
) -> dict[str, float]:
    """Allow each overwritten tensor two fp32 roundings, and a copy its cast as well.

    `of_change(argument)` is the relative error that is allowed in the update itself.
    """
    found = {}
    for argument, names in _outputs_by_argument(exact, writes).items():
        for before, name in zip(exact.arguments[argument], names, strict=True):
            after = exact.tensors[name].nan_to_num(0, 0, 0)
            size, change = max(largest(before), largest(after)), largest(after - before)
            found[name] = 2 * FP32_EPSILON * size + of_change(argument) * change
            found[name] += exact.epsilon * size if argument == "copies" else 0
    return found


def fresh_copies(writes: Sequence[str], exact: Exact, got: Mapping[str, Any]) -> Iterator[Measure]:
    """Require each copy to equal its new weight, cast once.

    A resumed run casts the weights afresh, so any other value would make it differ.
    """
    names = _outputs_by_argument(exact, writes)
    for index, (weight, copy) in enumerate(zip(names["weights"], names["copies"], strict=False)):
        if weight in got and copy in got and not exact.arguments["skip"]:
            stale = (got[weight].float().to(exact.dtype) != got[copy]).sum().item()
            yield Measure(f"copies[{index}], values that aren't the new weight's cast", stale, 0)
