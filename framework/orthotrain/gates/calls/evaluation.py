"""One call of an op, forward and backward, and the bounds on its results."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from orthotrain.gates.calls.context import OpContext
from orthotrain.gates.engine.checks import Mismatch
from orthotrain.measures import FP32_EPSILON, Measure, largest, located
from orthotrain.ops.contract import Exact, Op
from orthotrain.ops.inputs import Call, Inputs

OUTPUT_FACTOR, GRADIENT_FACTOR = 2, 3  # times the yardstick's own error
SCALAR_UPSTREAM = 3.0  # not 1, which would hide a loss that ignores its upstream gradient

Upstream = list[Tensor | None]


def leaf(x: Tensor, values: Tensor | None = None) -> Tensor:
    """A tensor that stands in for `x`, with no history and storage of its own."""
    return (x.clone() if values is None else values).detach().requires_grad_(x.requires_grad)


def argument_names(op: Op, call: Call) -> list[str]:
    """A name for each of `call.tensors()`."""
    arguments = call.named(op.reference)
    lists = {name: value for name, value in arguments.items() if isinstance(value, list)}
    names = {id(x): f"{name}[{i}]" for name, items in lists.items() for i, x in enumerate(items)}
    names |= {id(value): name for name, value in arguments.items()}
    return [names.get(id(x), f"argument {i}") for i, x in enumerate(call.tensors())]


def named_outputs(returned: Any) -> dict[str, Any]:
    outputs = tree_leaves(returned)
    if len(outputs) == 1:
        return {"output": outputs[0]}
    return {f"output {i}": y for i, y in enumerate(outputs)}


def backward(
    op: Op, call: Call, outputs: Mapping[str, Any], upstream: Upstream, *, retain: bool = False
) -> dict[str, Tensor]:
    """The gradient of each argument that takes one, and zeros where none arrives."""
    for x in call.tensors():
        x.grad = None
    given = [(y, g) for y, g in zip(outputs.values(), upstream, strict=True) if g is not None]
    if live := [(y, g) for y, g in given if y.requires_grad]:
        torch.autograd.backward([y for y, _ in live], [g for _, g in live], retain_graph=retain)
    return {
        f"grad {name}": torch.zeros_like(x) if x.grad is None else x.grad
        for name, x in zip(argument_names(op, call), call.tensors(), strict=True)
        if x.requires_grad
    }


def random_upstream(draw: Inputs, outputs: list[Any], size: float = 1.0) -> Upstream:
    def gradient(y: Tensor) -> Tensor:
        if y.ndim == 0:
            return torch.full_like(y, SCALAR_UPSTREAM * size)
        return draw.normal(*y.shape, std=size).to(y.dtype)

    return [gradient(y) if getattr(y, "requires_grad", False) else None for y in outputs]


def evaluate(
    op: Op, function: Callable[..., Any], call: Call, upstream: Callable[[list[Any]], Upstream]
) -> tuple[dict[str, Any], Upstream]:
    """The outputs and gradients by name, and the upstream gradients that gave them."""
    outputs = named_outputs(function(*call.args, **call.kwargs))
    given = upstream(list(outputs.values()))
    return outputs | backward(op, call, outputs, given), given


def exact_results(
    context: OpContext,
    op: Op,
    call: Call,
    upstream: Upstream,
    dtype: torch.dtype,
    nudge: Callable[[Tensor], Tensor] = lambda x: x,
) -> Exact:
    """The reference in float64, on a call in `dtype`. `nudge` may move each of its inputs."""

    def widen(x: Tensor) -> Tensor:
        widens = x.is_floating_point() and x.itemsize > 1  # FP8 input must stay FP8
        return leaf(x, nudge(x.to(torch.float64, copy=True)) if widens else None)

    call = call.map(widen).map(lambda t: torch.float64 if t == dtype else t, torch.dtype)
    wide = [None if g is None else nudge(g.double()) for g in upstream]
    reference = getattr(context.references(torch.float64), op.name)
    tensors, _ = evaluate(op, reference, call.map(leaf) if op.writes else call, lambda _: wide)
    detached = {name: x.detach() for name, x in tensors.items() if isinstance(x, Tensor)}
    return Exact(call.map(Tensor.detach).named(op.reference), wide, detached, dtype)


def rounding_floor(call: Call, dtype: torch.dtype) -> float:
    """The relative error from summing in fp32 in any order, and rounding the result to `dtype`."""
    shapes = [x.shape for x in call.tensors() if x.ndim]
    terms = max((max(shape[-1], shape[:-1].numel()) for shape in shapes), default=1)
    return float(torch.finfo(dtype).eps + (4 + terms**0.5) * FP32_EPSILON)


def underflow_floor(dtype: torch.dtype) -> float:
    """The absolute error from values that are too small for `dtype`, or subnormal in fp32."""
    return max(torch.finfo(dtype).tiny * torch.finfo(dtype).eps, torch.finfo(torch.float32).tiny)


class Expectation:
    """What a call should give: the reference in float64, and a bound for each tensor."""

    def __init__(
        self,
        context: OpContext,
        op: Op,
        call: Call,
        dtype: torch.dtype,
        upstream: Callable[[list[Any]], Upstream],
    ) -> None:
        self.op, self.call = op, call
        own = call.map(leaf)
        self.outputs = named_outputs(
            getattr(context.references(dtype), op.name)(*own.args, **own.kwargs)
        )
        self.upstream = upstream(list(self.outputs.values()))
        yardstick = self.outputs | backward(op, own, self.outputs, self.upstream)
        self._exactly = partial(exact_results, context, op, call, self.upstream, dtype)
        self.exact = self._exactly()
        floors = op.floors(self.exact) if op.floors else self._default_floors()
        underflow = underflow_floor(dtype)
        self.bounds = {}
        for name, want in self.exact.tensors.items():
            factor = OUTPUT_FACTOR if name in self.outputs else GRADIENT_FACTOR
            bound = factor * _finite_gap(yardstick[name], want) + floors.get(name, 0.0) + underflow
            self.bounds[name] = bound if want.is_floating_point() else 0.0

    def _default_floors(self) -> dict[str, float]:
        """The error that any correct implementation may have, however small the yardstick's is.

        It has three parts: rounding the result, summing in fp32 in any order, and rounding each
        input once more. The last part is measured, and it dominates where terms cancel.
        """
        exact, generator = self.exact, torch.Generator().manual_seed(0)

        def nudge(x: Tensor) -> Tensor:
            signs = torch.randint(2, x.shape, generator=generator, dtype=torch.int8).to(x) - 0.5
            return x * (1 + signs * exact.epsilon)

        nudged = self._exactly(nudge).tensors
        roundings = rounding_floor(self.call, exact.dtype)
        return {
            name: roundings * _finite_gap(want, 0) + _finite_gap(nudged[name], want)
            for name, want in exact.tensors.items()
        }

    def require_alike(self, outputs: Mapping[str, Any]) -> None:
        """Raises `Mismatch` unless the outputs have the reference's number, shape and kind.

        A scalar output, such as a loss, may be fp64 where the reference's is fp32.
        """
        if len(outputs) != len(self.outputs):
            raise Mismatch(f"it returns {len(outputs)} values, not {len(self.outputs)}")
        for name, want in self.outputs.items():
            got = outputs[name]
            if isinstance(got, Tensor) and got.ndim == 0 and got.dtype == torch.float64:
                got = got.float() if getattr(want, "dtype", None) == torch.float32 else got
            if _kind(got) != _kind(want):
                raise Mismatch(f"{name} is {_kind(got)}, not {_kind(want)}")

    def compare(self, got: Mapping[str, Tensor]) -> Iterator[Measure]:
        wide = {name: got[name].detach().double() for name in self.bounds if name in got}
        for name, values in wide.items():
            want = self.exact.tensors[name].double()
            error = values - want
            if got[name].is_floating_point():  # past the dtype's range, any answer will do
                error = error.where(want.abs() <= torch.finfo(got[name].dtype).max, 0)
            yield located(name, largest(error), self.bounds[name], error)
        yield from self.op.limits(self.exact, wide)


def _finite_gap(x: Tensor, y: Tensor | float) -> float:
    return largest((x.double() - y).nan_to_num(0, 0, 0)) if x.is_floating_point() else 0.0


def _kind(value: Any) -> str:
    if not isinstance(value, Tensor):
        return repr(value)
    return f"{tuple(value.shape)} {value.dtype} on {value.device}".replace("torch.", "")
