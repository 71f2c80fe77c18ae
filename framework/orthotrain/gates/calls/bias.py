"""Checks signed error, which catches rounding that leans one way.

Such rounding stays within every bound on an error's size, but it doesn't average out over a run.
For example, a bf16 store that truncates shrinks each value by 0.28%.
"""

import statistics
from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor

from orthotrain.measures import Measure

DRAWS = 12
STANDARD_ERRORS = 6
ALLOWED_EPSILONS = 0.25  # truncation has a bias of 0.36 epsilons

Biases = dict[str, float]


def biases(got: Mapping[str, Tensor], exact: Mapping[str, Tensor]) -> Biases:
    """Each tensor's mean error over its mean size, measured both away from zero and upwards."""
    found = {}
    for name, want in exact.items():
        if want.is_floating_point():
            error = got[name].detach().double() - want
            counts = error.isfinite()  # the other checks judge the rest
            error, want = error[counts], want[counts]
            size = want.abs().sum().item() or 1.0
            found[f"{name}, signed error in magnitude"] = (error * want.sign()).sum().item() / size
            found[f"{name}, signed error"] = error.sum().item() / size
    return found


def judge(
    got: Sequence[Biases], yardstick: Sequence[Biases], dtype: torch.dtype
) -> Iterator[Measure]:
    """Bound each mean bias. `got` and `yardstick` have an entry for each draw of the inputs.

    Errors within one call aren't independent, since a row shares its rounded scale. So chance is
    estimated from the spread between the draws.
    """
    for what in got[0]:
        values, plain = ([draw[what] for draw in draws] for draws in (got, yardstick))
        mean, spread = statistics.fmean(values), statistics.stdev(values)
        if mean and not spread:  # the inputs aren't drawn at random, so this is one sample
            continue
        chance = STANDARD_ERRORS * spread / len(values) ** 0.5
        allowed = ALLOWED_EPSILONS * torch.finfo(dtype).eps
        bound = max(allowed, chance, 2 * abs(statistics.fmean(plain)))
        yield Measure(f"{what} (mean {mean:+.2%})" if abs(mean) > bound else what, abs(mean), bound)
