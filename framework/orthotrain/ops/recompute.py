"""Whether a block's activations are kept for backward, or computed again."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from orthotrain.masks import DropoutKey
from orthotrain.measures import FP32_EPSILON, Measure, largest
from orthotrain.ops.contract import Case, Op, Property
from orthotrain.ops.dropout import dropout
from orthotrain.ops.inputs import Call, Inputs
from orthotrain.ops.properties import Function

BLOCKS = 130  # more than the deepest models have


def recompute(block: Callable[..., Any], *args: Any) -> Any:
    """Call the block. Implementations differ only in what they keep for backward."""
    return block(*args)


def _block(
    x: Tensor, weight: Tensor, key: DropoutKey, absent: None, shift: Tensor
) -> tuple[Any, Tensor]:
    """Like a decoder's block: it has two outputs, and not every argument takes a gradient."""
    y = (linear(x, weight.to(x.dtype)) + shift.to(x.dtype)).tanh()
    return dropout(y * y, p=0.5, key=key), x + y


def _call(draw: Inputs) -> Call:
    x, weight = draw.activation(3, 5, 24), draw.weight(24, 24, std=0.2)
    return Call(_block, x, weight, draw.key(), None, draw.normal(24))


def cases() -> Iterator[Case]:
    yield Case("block", _call)
    yield Case("one-output", lambda draw: Call(torch.tanh, draw.activation(3, 67)))


def _autocast(run: Function, draw: Inputs) -> Iterator[Measure]:
    """Check that recompute restores autocast, and reaches a weight that the block closes over."""
    x, weight = draw.weight(19, 24), draw.weight(24, 24, std=0.2)
    gradients = []
    for runner in recompute, run:
        x.grad = weight.grad = None
        with torch.autocast(draw.device.type, draw.dtype):
            y = runner(lambda x: linear(x, weight).float().tanh(), x)
        y.sum().backward()
        gradients.append({"grad x": x.grad, "grad weight": weight.grad})
    return _alike(gradients[0], gradients[1], roundings=1)


def _many_blocks(run: Function, draw: Inputs) -> Iterator[Measure]:
    """A deep model's blocks all wait for backward at once, each with its own input and mask."""
    x, shift, key = draw.activation(3, 8), draw.normal(8), draw.key()
    weight, gradients = draw.weight(8, 8, std=0.2), []
    for runner in recompute, run:
        x.grad, weight.grad, stream = None, None, x
        for site in range(BLOCKS):
            branch, stream = runner(_block, stream, weight, key.at(site), None, shift)
            stream = (stream + branch / 8) * 0.9
        stream.sum().backward()
        gradients.append({"grad x": x.grad, "grad weight": weight.grad})
    return _alike(gradients[0], gradients[1], roundings=BLOCKS)


def _alike(wanted: Mapping[str, Any], got: Mapping[str, Any], roundings: int) -> Iterator[Measure]:
    for name, want in wanted.items():
        error = torch.inf if got[name] is None else largest(got[name] - want)
        yield Measure(name, error, roundings * FP32_EPSILON * largest(want))


def properties() -> Iterator[Property]:
    yield Property("many-blocks", _many_blocks, precisions=("fp32",))
    yield Property("autocast", _autocast, precisions=("bf16", "fp16"))


OP = Op(name="recompute", reference=recompute, cases=cases, properties=properties, baseline="off")
