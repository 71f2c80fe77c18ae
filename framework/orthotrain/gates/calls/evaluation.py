"""Makes one call of an op, forward and backward, and names its arguments and its results.

The results are "output", or "output 0" and so on, and "grad <argument>". An implementation that
draws its own dropout mask is compared with the reference `under_mask(call, drawn_mask(...))`.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from orthotrain.gates.engine.checks import Mismatch
from orthotrain.masks import DropoutKey, ReplayKey
from orthotrain.measures import is_wide_float, shape_and_dtype
from orthotrain.ops.contract import Op
from orthotrain.ops.inputs import Call, Inputs
from orthotrain.ops.low_rank import LowRankSum
from orthotrain.system.generators import GeneratorState

SCALAR_UPSTREAM = 3.0  # not 1, which would hide a loss that ignores its upstream gradient

Results = dict[str, Any]
Upstream = list[Tensor | None]  # the gradient given to each output
MakeUpstream = Callable[[Results], Upstream]  # given the outputs


def leaf(x: Tensor, values: Tensor | None = None) -> Tensor:
    """A tensor that stands in for `x`, with no history and storage of its own."""
    return (x.clone() if values is None else values).detach().requires_grad_(x.requires_grad)


def named_tensors(op: Op, call: Call) -> dict[str, Tensor]:
    """`call.tensors()` by name. One in a list is named like "weights[0]"."""
    arguments = call.named(op.reference)
    lists = {name: value for name, value in arguments.items() if isinstance(value, list)}
    names = {id(x): f"{name}[{i}]" for name, items in lists.items() for i, x in enumerate(items)}
    for name, value in arguments.items():
        if isinstance(value, LowRankSum):
            names |= {id(x): f"{name}.{part}" for part, x in value._asdict().items()}
    names |= {id(value): name for name, value in (call.kwargs | arguments).items()}
    return {names.get(id(x), f"argument {i}"): x for i, x in enumerate(call.tensors())}


def map_named(op: Op, call: Call, change: Callable[[str, Tensor], Tensor]) -> Call:
    """The call with `change(name, x)` in place of each tensor. No tensor may be in it twice."""
    names = iter(named_tensors(op, call))
    return call.map(lambda x: change(next(names), x))


def named_outputs(returned: Any) -> Results:
    outputs = tree_leaves(returned)
    if len(outputs) == 1:
        return {"output": outputs[0]}
    return {f"output {i}": y for i, y in enumerate(outputs)}


def forward(function: Callable[..., Any], call: Call) -> Results:
    return named_outputs(function(*call.args, **call.kwargs))


def backward(
    op: Op, call: Call, outputs: Results, upstream: Upstream, *, retain: bool = False
) -> Results:
    for x in call.tensors():
        x.grad = None
    if live := differentiable(outputs, upstream):
        torch.autograd.backward([y for y, _ in live], [g for _, g in live], retain_graph=retain)
    return gradients(op, call)


def differentiable(outputs: Results, upstream: Upstream) -> list[tuple[Tensor, Tensor]]:
    """The outputs that backward starts from, each with its upstream gradient."""
    pairs = zip(outputs.values(), upstream, strict=True)
    return [(y, g) for y, g in pairs if g is not None and y.requires_grad]


def gradients(op: Op, call: Call) -> Results:
    """The gradient of each argument that takes one, and zeros where none has arrived."""
    return {
        f"grad {name}": torch.zeros_like(x) if x.grad is None else x.grad
        for name, x in named_tensors(op, call).items()
        if x.requires_grad
    }


def evaluate(op: Op, function: Callable[..., Any], call: Call, upstream: MakeUpstream) -> Results:
    """The outputs and the gradients."""
    outputs = forward(function, call)
    return outputs | backward(op, call, outputs, upstream(outputs))


def random_upstream(draw: Inputs, outputs: Results, size: float = 1.0) -> Upstream:
    def gradient(y: Tensor) -> Tensor:
        if y.ndim == 0:
            return torch.full_like(y, SCALAR_UPSTREAM * size)
        return draw.normal(*y.shape, std=size).to(y.dtype)

    return [gradient(y) if is_wide_float(y) and y.requires_grad else None for y in outputs.values()]


def require_alike(outputs: Mapping[str, Any], expected: Mapping[str, Any]) -> None:
    """Raises `Mismatch` unless the outputs have the expected number, shapes, dtypes and devices.

    A scalar output, such as a loss, may be fp64 where the reference's is fp32.
    """
    if len(outputs) != len(expected):
        raise Mismatch(f"it returns {len(outputs)} values, not {len(expected)}")
    for name, want in expected.items():
        got = outputs[name]
        if isinstance(got, Tensor) and got.ndim == 0 and got.dtype == torch.float64:
            got = got.float() if getattr(want, "dtype", None) == torch.float32 else got
        if _kind(got) != _kind(want):
            raise Mismatch(f"{name} is {_kind(got)}, not {_kind(want)}")


def _kind(value: Any) -> str:
    if not isinstance(value, Tensor):
        return repr(value)
    return f"{shape_and_dtype(value)} on {value.device}"


def drawn_mask(
    op: Op, function: Callable[..., Any], call: Call, before: GeneratorState
) -> Tensor | None:
    """The mask that `function` drew for `call` from the state `before`, or None if it drew none.

    It calls `function` again, so `call` must have the strides of the real call. Its values don't
    matter. The generators end up as they are now.
    """
    if op.read_mask is None:
        return None
    now = GeneratorState(before.device)
    try:
        return op.read_mask(before.rewound(function), call)
    finally:
        now.restore()


def under_mask(call: Call, mask: Tensor | None) -> Call:
    """The call with a key that gives `mask` to the op's reference, its yardstick and its floors."""
    return call if mask is None else call.map(lambda key: ReplayKey.of(key, mask), DropoutKey)
