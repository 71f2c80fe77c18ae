"""Checks an implementation that draws its own masks, by giving the reference the same masks.

before = GeneratorState(device)
output = function(*call.args, **call.kwargs)
mask = drawn_mask(op, function, call, before)
expected = judge.expect(op, under_mask(call, mask), upstream)
"""

from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor

from orthotrain.masks import DropoutKey, ReplayKey
from orthotrain.measures import Measure
from orthotrain.ops.contract import Op
from orthotrain.ops.inputs import Call
from orthotrain.ops.properties import Z_LIMIT
from orthotrain.system.generators import GeneratorState

# FlashAttention compares 8 random bits with its threshold, so its rate is no finer than this.
RATE_STEP = 1 / 256
FEWEST_EXPECTED = 100  # with fewer expected drops or keeps, a count is too far from normal to test

NOT_REPEATED = (
    "its dropout mask changes from call to call, even with the same key and the same state of "
    "PyTorch's generators, so recompute would see another mask than forward did. Draw it from the "
    "key, as docs/masks.md specifies, or from PyTorch's generator and declare own_masks=True."
)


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


def judge_rate(
    op: Op, reference: Callable[..., Any], call: Call, mask: Tensor
) -> Iterator[Measure]:
    """Check a mask's keep rate, counting only the elements that can affect the reference."""
    assert op.read_mask is not None
    request = op.check(*call.args, **call.kwargs)
    matters = op.read_mask(reference, under_mask(call, mask.new_ones(mask.shape)))
    if request is None or matters is None:
        return
    p, kept = request.p, mask[matters]
    if kept.numel() * min(p, 1 - p) >= FEWEST_EXPECTED:
        rate = kept.sum().item() / kept.numel()
        bound = Z_LIMIT * (p * (1 - p) / kept.numel()) ** 0.5 + RATE_STEP
        yield Measure(f"keep rate at p={p}, distance from {1 - p:g}", abs(rate - (1 - p)), bound)


def undeclared(mask: Tensor, contract: Tensor) -> str:
    """What to tell the author of a kernel that is correct apart from its mask."""
    differing = int((mask != contract).sum())
    return (
        f"it breaks the mask contract by drawing its own dropout mask: {differing:,} "
        f"of {mask.numel():,} decisions differ. Under that mask its values are right. Either draw "
        "the contract's mask from the key (docs/masks.md), or declare "
        "Implementation(own_masks=True) and train with trainer.own_masks=true, or decline p > 0."
    )
