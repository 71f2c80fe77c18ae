"""Holds an implementation that draws its own dropout masks to the reference under those masks.

before = GeneratorState(device)
output = function(*call.args, **call.kwargs)
mask = drawn_mask(op, function, call, before)
expected = Expectation(context, op, under_mask(call, mask), dtype, upstream)
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from orthotrain.masks import DropoutKey, GeneratorState, ReplayKey
from orthotrain.ops.contract import Op
from orthotrain.ops.inputs import Call


def drawn_mask(
    op: Op, function: Callable[..., Any], call: Call, before: GeneratorState
) -> Tensor | None:
    """The mask that `function` drew for `call` from the state `before`, or None if it drew none.

    It calls `function` again, so `call` must have the strides of the real call, though not its
    values. The generators are left as they are now.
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
