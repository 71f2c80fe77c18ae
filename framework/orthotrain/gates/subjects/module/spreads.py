"""Compares the forward passes of two variants over many seeds, where their draws can't be matched.

Finite differences can't show a wrong forward pass, such as a dropout that forgets to scale. This
check catches a fault that shifts the outputs' mean or spread by a fair share of their random
variation.
"""

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from orthotrain.gates.engine.bounds import Observation
from orthotrain.gates.subjects.module.variants import Variant
from orthotrain.measures import Measure

SEEDS = 48
MOST_VALUES = 4096  # of each output
Z_LIMIT = 6  # standard errors; chance exceeds this less than once in a million tests


def sample_outputs(variant: Variant, first_seed: int) -> Observation:
    """The loss and each output that keeps its shape, as (seeds, values)."""
    own, found = variant.seed, []
    for offset in range(first_seed, first_seed + SEEDS):
        variant.seed = (own + 2 * offset) % 2**64  # ranks have neighbouring seeds
        seen = variant.run(backward=False).observation
        found.append({k: x.flatten()[:: 1 + x.numel() // MOST_VALUES] for k, x in seen.items()})
    variant.seed = own
    return {
        name: torch.stack([one[name] for one in found]).double().nan_to_num(torch.nan, 0, 0)
        for name, x in found[0].items()
        if x.numel() and all(name in one and one[name].shape == x.shape for one in found)
    }


def compare_spreads(
    got: Observation, want: Observation, rounding: Mapping[str, float]
) -> Iterator[Measure]:
    """`rounding` has the RMS error that each tensor may have in any one pass."""
    for name in (name for name in want if name in got and got[name].shape == want[name].shape):
        finite = want[name].isfinite().all(0)
        a, b = got[name][:, finite], want[name][:, finite]
        slack = rounding.get(name, 0.0) * a.shape[1] ** 0.5
        # Half of the seeds find the direction in which the means differ, and the others test it.
        towards = a[::2].mean(0) - b[::2].mean(0)
        towards /= towards.norm().clamp(min=1e-300)
        yield _same_mean(
            f"{name}, its mean over seeds", a[1::2] @ towards, b[1::2] @ towards, slack
        )
        got_spread, spread = ((x - x.mean(0)).norm(dim=1) for x in (a, b))
        if a.shape[1] > 1:  # with one value, the spread is too far from normal to test
            yield _same_mean(f"{name}, its spread over seeds", got_spread, spread, slack)


def _same_mean(what: str, a: Tensor, b: Tensor, slack: float) -> Measure:
    standard_error = ((a.var() + b.var()) / len(a)).sqrt()
    return Measure(
        what, float((a.mean() - b.mean()).abs()), Z_LIMIT * float(standard_error) + slack
    )
