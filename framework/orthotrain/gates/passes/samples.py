"""Checks a batch, as it is given, against its samples alone.

A loss may be a sum, a mean over samples or a mean over tokens. In each case a batch's gradient is a
weighted sum of its samples' gradients. So the weights are fitted, and what they can't account for
comes from the batch itself: padding that is read, positions that moved, or samples that meet.
"""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass

import torch

from orthotrain.errors import Declined
from orthotrain.gates.engine.bounds import Observation, is_gradient
from orthotrain.gates.passes.batches import Rows, Samples, Sampling, are_equal
from orthotrain.gates.passes.checks import TOO_SENSITIVE, all_hold
from orthotrain.gates.passes.copies import Refused
from orthotrain.gates.passes.draws import NEUTRAL
from orthotrain.gates.passes.rounding import RoundingOracle
from orthotrain.measures import Measure

MOST_PARTS = 16  # a larger batch is compared with this many groups of its samples
PARTS_BYTES = 1 << 29  # the most that the parts' gradients may take
# A sample may be a pair or a triple of rows, as a chosen and a rejected answer are.
_TUPLES = [Rows(size, stacked) for size in (2, 3) for stacked in (True, False)]


@dataclass(frozen=True)
class Verdict:
    sampling: Sampling  # how the batch was taken apart
    measures: list[Measure]
    refusal: str = ""  # why there are no measures

    @property
    def holds(self) -> bool:
        return bool(self.measures) and all_hold(self.measures)


def against_samples(oracle_for: Callable[[bool], RoundingOracle], given: Sampling) -> Verdict:
    """`oracle_for(training)` gives the batch's oracle under neutral draws.

    Eval mode is tried first, since BatchNorm's samples are meant to meet in training.
    """
    for training in False, True:
        try:
            oracle = oracle_for(training)
        except Refused:  # it may compute a loss only in training
            continue
        if oracle.follows_draws and oracle.is_finite and _has_gradient(oracle):
            first = _verdict(oracle, given)
            if first.holds or given != Rows():
                return first
            others = (_verdict(oracle, rows) for rows in _TUPLES)
            return next((one for one in others if one.holds), first)
    return Verdict(given, [], "the model's random draws can't be followed from sample to sample")


def _verdict(oracle: RoundingOracle, sampling: Sampling) -> Verdict:
    try:
        alone = _alone(oracle, sampling.of(oracle.blueprint.batch))
        bounds = oracle.target(oracle.truth, pairs=1).bounds
        together = dataclasses.replace(oracle.truth, observation=_fitted(oracle, alone, bounds))
        measures = oracle.compare(together)
    except Declined as refusal:
        on_one = "on a sample alone, " * isinstance(refusal, Refused)
        return Verdict(sampling, [], f"{on_one}{refusal}")
    if all_hold(measures) and not oracle.is_conclusive(measures):
        return Verdict(sampling, [], TOO_SENSITIVE)
    return Verdict(sampling, measures)


def _alone(oracle: RoundingOracle, samples: Samples) -> list[Observation]:
    """Each sample's loss and gradients. One with no target has no finite loss, and is left out."""
    blueprint = oracle.blueprint
    if len(samples) < 2 and are_equal(samples.batch(), blueprint.batch):
        raise Declined("the batch has only one sample")
    size = sum(x.nbytes for x in oracle.truth.observation.values())
    parts = samples.split(max(2, min(MOST_PARTS, PARTS_BYTES // size)))
    runs = (RoundingOracle(dataclasses.replace(blueprint, batch=x.batch()), NEUTRAL) for x in parts)
    found = [run.truth.observation for run in runs if run.is_finite and _has_gradient(run)]
    if not found:
        raise Declined("a sample alone gives no gradient, so the loss seems to compare samples")
    return found


def _has_gradient(oracle: RoundingOracle) -> bool:
    return any(size for name, size in oracle.sizes.items() if is_gradient(name))


def _fitted(
    oracle: RoundingOracle, alone: list[Observation], bounds: dict[str, float]
) -> Observation:
    """The weighted sum of `alone` that is nearest to the batch, in units of each tensor's bound."""
    truth = oracle.truth.observation
    names = [name for name in truth if name == "loss" or is_gradient(name)]
    products = torch.zeros(len(alone) + 1, len(alone) + 1, dtype=torch.float64)
    for name in (name for name in names if bounds[name]):
        rows = torch.stack([one[name].flatten() for one in (*alone, truth)]).double() / bounds[name]
        products += (rows @ rows.T).cpu() / max(1, rows.shape[1])
    scale = products.diagonal()[:-1].clamp(min=1e-300).sqrt()  # samples may differ greatly in size
    inverse = torch.linalg.pinv(products[:-1, :-1] / scale.outer(scale), hermitian=True)
    weights = (inverse @ (products[:-1, -1] / scale) / scale).tolist()
    return {
        name: torch.stack([w * one[name].double() for w, one in zip(weights, alone, strict=True)])
        .sum(0)
        .to(truth[name].dtype)
        for name in names
    }
