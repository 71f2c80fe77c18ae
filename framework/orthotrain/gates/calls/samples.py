"""Samples of what a sound kernel may give for a call: the reference, under other rounding errors.

The yardstick is one such sample. It says too little where a result has few values, where the true
gradient vanishes, or where a result jumps, as a choice among ties and a quantised value do.
"""

import math
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from orthotrain.gates.calls.arithmetic import is_wide_float, rounded
from orthotrain.gates.calls.evaluation import leaf
from orthotrain.measures import FP32_EPSILON, largest_finite

SUM_ROUNDINGS = 4  # a sum of an argument's values is off by this many roundings of the largest
MOST_RELATIVE = 2.0**-10  # so that a mask's -1e9 doesn't drown the values beside it
TINY = 1e-30  # breaks the ties in a tensor of zeros


def jitter(number: int, epsilon: float) -> Callable[[Tensor], Tensor]:
    """Makes the inputs of sample `number`: in fp32, each value moved by up to `epsilon` of itself.

    Samples come in pairs that move in opposite directions, so each pair breaks a tie both ways.
    """
    generator = torch.Generator().manual_seed(number // 2)

    def move(x: Tensor) -> Tensor:
        if not is_wide_float(x):
            return leaf(x)
        values = x.detach().to(torch.promote_types(x.dtype, torch.float32))
        size, top = values.abs().nan_to_num(0, 0, 0), largest_finite(values)
        summed = (size * MOST_RELATIVE).clamp(max=SUM_ROUNDINGS * FP32_EPSILON * top)
        reach = size * epsilon + summed + (0 if top else TINY)
        shares = torch.rand(x.shape, generator=generator).to(x.device) * 2 - 1
        return leaf(x, values + (-1) ** number * shares * reach)

    return move


def dither(number: int) -> float:
    """A scale from 1 to 2 for sample `number`, under which values round differently."""
    return float(2 ** ((number + 1) * (math.sqrt(5) - 1) / 2 % 1))


def saving_in(dtype: torch.dtype, number: int) -> torch.autograd.graph.saved_tensors_hooks:
    """Rounds what forward saves for backward, as a kernel that keeps only its output does."""

    def pack(x: Tensor) -> Tensor:
        if not is_wide_float(x):
            return x
        stored = rounded(rounded(x, 2 * FP32_EPSILON, dither(number)), torch.finfo(dtype).eps)
        return stored + (x.detach() - stored).nan_to_num(0) / 16  # so that no broken tie comes back

    return torch.autograd.graph.saved_tensors_hooks(pack, lambda x: x)


def spread(truth: Tensor, samples: Sequence[Tensor]) -> Tensor:
    """For each value, the furthest that a sample is from the truth."""
    furthest = torch.zeros_like(truth, dtype=torch.float64)
    for sample in samples:
        furthest = furthest.maximum((sample.double() - truth).abs_().nan_to_num_(0, 0, 0))
    return furthest


def sound_choices(
    got: Tensor, truth: Tensor, samples: Sequence[Tensor], arguments: Mapping[str, object]
) -> Tensor:
    """Which values of an integer, boolean or FP8 result are right.

    Those are the ones that the truth or a sample has. Where the samples disagree on an index, so is
    another index of an equal value, unless it is given twice.
    """
    values, wanted = got.double(), truth.double()
    right, undecided = values == wanted, torch.zeros_like(got, dtype=torch.bool)
    for sample in samples:
        right |= values == sample.double()
        undecided |= wanted != sample.double()
    if not is_index(got) or not got.numel():
        return right
    for x in (x for x in arguments.values() if isinstance(x, Tensor) and x.is_floating_point()):
        for axis in range(x.ndim):
            right |= undecided & _point_at_equals(x, axis, got, truth)
    if got.ndim > 1 and not any(_repeats(one).any() for one in (truth, *samples)):
        right &= (values == wanted) | ~_repeats(got)
    return right


def is_index(x: Tensor) -> bool:
    return x.dtype in (torch.int32, torch.int64)


def _point_at_equals(x: Tensor, axis: int, a: Tensor, b: Tensor) -> Tensor | bool:
    """Where `a` and `b`, taken as indices along an axis of `x`, find the same value."""
    others = [*x.shape[:axis], *x.shape[axis + 1 :]]
    indices = [
        y.long() if y.ndim == x.ndim else y.long().unsqueeze(min(axis, y.ndim)) for y in (a, b)
    ]
    shape, size = indices[0].shape, x.shape[axis]
    if len(shape) != x.ndim or [*shape[:axis], *shape[axis + 1 :]] != others or not size:
        return False
    found = [x.double().gather(axis, index.clamp(0, size - 1)) for index in indices]
    return (found[0] == found[1]).reshape(a.shape) & (a >= 0) & (a < size)


def _repeats(x: Tensor) -> Tensor:
    """Which values occur more than once along the last axis."""
    ordered, x = x.sort().values.contiguous(), x.contiguous()
    return torch.searchsorted(ordered, x, right=True) - torch.searchsorted(ordered, x) > 1
