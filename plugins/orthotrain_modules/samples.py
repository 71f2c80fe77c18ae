"""Checks a batch, as it is given, against its samples alone.

A loss may be a sum, a mean over samples or a mean over tokens. In each case a batch's gradient is a
weighted sum of its samples' gradients. So the weights are fitted, and what they can't account for
comes from the batch itself: padding that is read, positions that moved, or samples that meet.
A loss that adds up terms may divide each by a count of its own, so each term can have a weight.
"""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from orthotrain import Declined, Measure
from orthotrain.gates import NEUTRAL, TOO_SENSITIVE, Comparison, Observation, all_hold, is_gradient
from orthotrain_modules.batches import Rows, Samples, Sampling, are_equal
from orthotrain_modules.copies import Blueprint, Refused
from orthotrain_modules.rounding import RoundingOracle
from orthotrain_modules.subjects import Loss

MOST_PARTS = 16  # a larger batch is compared with this many groups of its samples
MOST_TERMS = 32  # of a loss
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


def against_samples(blueprint: Blueprint, given: Sampling) -> Verdict:
    """Compare the blueprint's batch with its samples, under neutral draws.

    Eval mode is tried first, since BatchNorm's samples are meant to meet in training.
    """
    for training in False, True:
        try:
            oracle = RoundingOracle(dataclasses.replace(blueprint, training=training), NEUTRAL)
        except Refused:  # it may compute a loss only in training
            continue
        if oracle.follows_draws and oracle.is_finite and oracle.has_gradient:
            first = _verdict(oracle, given)
            if first.holds or given != Rows():
                return first
            others = (_verdict(oracle, rows) for rows in _TUPLES)
            return next((one for one in others if one.holds), first)
    return Verdict(given, [], "the model's random draws can't be followed from sample to sample")


def _verdict(oracle: RoundingOracle, sampling: Sampling) -> Verdict:
    try:
        parts = _parts(oracle, sampling.of(oracle.blueprint.batch))
        if not (alone := [seen for part in parts for seen in _observed(part)]):
            raise Declined("a sample alone gives no gradient, so the loss seems to compare samples")
        found = _against_fit(oracle, alone)
        if not all_hold(found.measures) and (terms := [x for part in parts for x in _terms(part)]):
            by_terms = _against_fit(oracle, alone + terms)
            found = by_terms if all_hold(by_terms.measures) else found
    except Declined as refusal:
        on_one = "on a sample alone, " * isinstance(refusal, Refused)
        return Verdict(sampling, [], f"{on_one}{refusal}")
    if all_hold(found.measures) and not found.conclusive:
        return Verdict(sampling, [], TOO_SENSITIVE)
    return Verdict(sampling, found.measures)


def _parts(oracle: RoundingOracle, samples: Samples) -> list[Blueprint]:
    blueprint = oracle.blueprint
    if len(samples) < 2 and are_equal(samples.batch(), blueprint.batch):
        raise Declined("the batch has only one sample")
    size = sum(x.nbytes for x in oracle.truth.observation.values())
    parts = samples.split(max(2, min(MOST_PARTS, PARTS_BYTES // size)))
    return [dataclasses.replace(blueprint, batch=part.batch()) for part in parts]


def _observed(part: Blueprint) -> list[Observation]:
    """Its loss and gradients, or nothing if it has no target and so no finite loss."""
    run = RoundingOracle(part, NEUTRAL)
    return [run.truth.observation] if run.is_finite and run.has_gradient else []


def _terms(part: Blueprint) -> Iterator[Observation]:
    """The same for each scalar that its loss adds to another."""
    for number in range(MOST_TERMS):
        try:
            yield from _observed(dataclasses.replace(part, loss=partial(_term, part.loss, number)))
        except Refused:  # there is no such term
            return


def _term(loss: Loss, number: int, model: Any, batch: Any) -> Tensor:
    additions = _Additions()
    with additions:
        loss(model, batch)
    return additions.terms[-1 - number]


class _Additions(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.terms: list[Tensor] = []
        self._sums: set[Any] = set()  # their nodes in the graph

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "").strip("_") not in ("add", "radd", "iadd", "sub", "isub"):
            return func(*args, **kwargs or {})
        scalars = [x for x in args if isinstance(x, Tensor) and not x.ndim and x.requires_grad]
        self.terms += [x.clone() for x in scalars if x.grad_fn not in self._sums]
        total = func(*args, **kwargs or {})
        self._sums.add(getattr(total, "grad_fn", None))
        return total


def _against_fit(oracle: RoundingOracle, alone: list[Observation]) -> Comparison:
    """Compare the batch with the nearest weighted sum of `alone`, in units of the bounds."""
    truth, bounds = oracle.truth.observation, oracle.target(oracle.truth, pairs=1).bounds
    names = [name for name in truth if name == "loss" or is_gradient(name)]
    # The columns may be nearly dependent, so they are reduced by QR, one tensor at a time.
    triangle = torch.zeros(1, len(alone) + 1, dtype=torch.float64)
    for name in (name for name in names if bounds[name] and truth[name].numel()):
        columns = torch.stack([one[name].flatten() for one in (*alone, truth)], 1).cpu().double()
        columns /= bounds[name] * len(columns) ** 0.5
        triangle = torch.linalg.qr(torch.cat([triangle, columns]), mode="r").R
    solved = torch.linalg.lstsq(triangle[:, :-1], triangle[:, -1:], driver="gelsd")
    weights = solved.solution.flatten().tolist()
    fit = {
        name: torch.stack([w * one[name].double() for w, one in zip(weights, alone, strict=True)])
        .sum(0)
        .to(truth[name].dtype)
        for name in names
    }
    return oracle.judge(dataclasses.replace(oracle.truth, observation=fit))
