"""Checks a pass's gradients against finite differences of its own loss, under a fixed seed.

This needs no reference, so it works where the masks can't be read. It is weaker than a comparison
with the reference: it tries only one direction for each weight, and it misses a fault that forward
and backward share.
"""

import itertools
import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from orthotrain.gates.engine.bounds import FACTOR, Target
from orthotrain.gates.subjects.module.references import TOO_LOOSE
from orthotrain.gates.subjects.module.subject import Loss
from orthotrain.gates.subjects.module.variants import Variant
from orthotrain.measures import FP32_EPSILON, Measure

Vector = dict[str, Tensor]  # a tensor for each of some weights

LARGEST_CHANGE = 2**14  # the most that the first step may change the loss, in units of its noise
STEPS = 8  # the number of step lengths to try, each half the one before
LONGEST_STEP = 0.1  # as a share of the size of the weights that it moves
# A ReLU whose input is near 0 spoils the slope at one point, whereas a fault spoils it everywhere.
# So a slope fails only if it also fails at this many nearby points, which are reached by moving
# each weight by about this share of its value.
NEARBY_POINTS, NEARBY_SHARE = 2, 0.03
AGAINST_DIFFERENCES = "against differences of the loss"
ALL_WEIGHTS = "of all weights"  # names the direction that moves every weight at once


def check_differences(variant: Variant, guide: Target) -> list[Measure]:
    """Measure the loss's slope along each weight, wherever it can be found precisely enough.

    `guide` is the reference under other random draws, and its bounds allow for rounding. Each slope
    is taken halfway between the guide's gradient and the pass's own, so that there is still a
    direction when one of them is wrongly zero.
    """
    slopes = _Slopes(variant, guide)
    if broken := [name for name, x in slopes.gradients.items() if not x.isfinite().all()]:
        return [Measure(f"grad {broken[-1]} that isn't finite", math.inf, 0)]
    measures = {group: slopes.measure(group) for group in (*reversed(slopes.weights), ALL_WEIGHTS)}
    for seed in range(1, 1 + NEARBY_POINTS):
        if failing := [group for group, one in measures.items() if one and not one.holds]:
            with slopes.moved(slopes.jitter(NEARBY_SHARE, seed)):
                elsewhere = _Slopes(variant, guide)
                again = {group: elsewhere.measure(group) for group in failing}
            measures |= {group: one for group, one in again.items() if not one or one.holds}
    return [measure for measure in measures.values() if measure]


class _Slopes:
    """The gradient at the variant's present weights, and the loss around them."""

    def __init__(self, variant: Variant, guide: Target) -> None:
        self.variant, seen = variant, variant.run()
        self.weights = {k: x.detach() for k, x in variant.weights.items() if x.is_floating_point()}
        self.gradients = {name: seen.observation[f"grad {name}"] for name in self.weights}
        self.guides = {name: guide.truth[f"grad {name}"] for name in self.weights}
        # The norm of each gradient's rounding error, which a slope's error can't exceed.
        self.rounding = {
            k: guide.bounds[f"grad {k}"] * x.numel() ** 0.5 for k, x in self.weights.items()
        }
        self.loss, self.epsilon = float(seen.observation["loss"]), seen.epsilon
        changes = (self._change(self.jitter(self.epsilon, seed)) for seed in range(3))
        # A loss in 16 bits may not move at all, and is then known only to its last digit.
        noise = max(map(abs, changes)) or self.epsilon * abs(self.loss)
        self.noise = noise + FP32_EPSILON * abs(self.loss)

    def measure(self, group: str) -> Measure | None:
        names = list(self.weights) if group == ALL_WEIGHTS else [group]
        gradient, guide, weights = (
            {name: x[name] for name in names} for x in (self.gradients, self.guides, self.weights)
        )
        own, guided = _unit(gradient), _unit(guide)
        direction = _unit({name: own[name] + guided[name] for name in names})
        if not _norm(direction):
            direction = _unit(_random_like(weights, seed=0))
        slope = _dot(gradient, direction)
        expected = max(abs(slope), abs(_dot(guide, direction)))
        count = sum(x.numel() for x in weights.values())
        step = LONGEST_STEP * max(_norm(weights), 0.02 * count**0.5)  # weights may all be zero
        if expected and self.noise:
            step = min(step, LARGEST_CHANGE * self.noise / expected)

        rounding = math.hypot(*(self.rounding[name] for name in names))
        found, bound = self._slope(direction, step, claimed=slope, slack=rounding)
        what = f"grad {group}, {AGAINST_DIFFERENCES}"
        measure = Measure(what, abs(found - slope), bound + rounding)
        return measure if not measure.holds or measure.bound < TOO_LOOSE * abs(slope) else None

    def jitter(self, share: float, seed: int) -> Vector:
        noise = _random_like(self.weights, seed)
        return {name: x * noise[name] * share for name, x in self.weights.items()}

    @contextmanager
    def moved(self, moves: Vector) -> Iterator[None]:
        kept = {name: self.weights[name].clone() for name in moves}
        try:
            for name, move in moves.items():
                self.weights[name].add_(move)
            yield
        finally:
            for name, x in kept.items():
                self.weights[name].copy_(x)

    def _change(self, moves: Vector) -> float:
        with self.moved(moves):
            return float(self.variant.run(backward=False).observation["loss"]) - self.loss

    def _slope(
        self, direction: Vector, longest: float, *, claimed: float, slack: float
    ) -> tuple[float, float]:
        """The loss's slope along `direction`, and how far off that may be.

        A long step is distorted by curvature and jumps, and a short one by noise. So this halves
        the step repeatedly, and takes the estimate at which three steps in a row agree best. If the
        first estimate already agrees with `claimed`, it stops there.
        """
        steps = [longest / 2**halvings for halvings in range(STEPS)]
        slopes, bends = [], []
        for step in steps:
            up, down = (
                self._change({name: x * length for name, x in direction.items()})
                for length in (step, -step)
            )
            slopes.append((up - down) / (2 * step))
            bends.append((up + down) / (2 * step))
            if step == longest and abs(slopes[0] - claimed) <= FACTOR * self.noise / step + slack:
                return slopes[0], FACTOR * self.noise / step
        estimates = []
        for i in range(1, STEPS - 1):
            spread = max(abs(a - b) for a, b in itertools.combinations(slopes[i - 1 : i + 2], 2))
            # Curvature's term cancels here, and a kink's doesn't.
            kink = abs(2 * bends[i] - bends[i - 1])
            estimates.append((FACTOR * (spread + self.noise / steps[i]) + kink, slopes[i]))
        finite = [estimate for estimate in estimates if math.isfinite(sum(estimate))]
        bound, slope = min(finite, default=(math.inf, 0))
        return slope, bound


def holding_detached(loss: Loss) -> Loss:
    """The loss with each `.detach()` frozen at its first value, since backward assumes that."""
    first: list[Tensor] = []

    def held(model: Any, batch: Any) -> Any:
        with _HoldingDetached(first):
            return loss(model, batch)

    return held


class _HoldingDetached(TorchFunctionMode):
    def __init__(self, first: list[Tensor]) -> None:
        super().__init__()
        self.first, self._calls = first, 0

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if func in (Tensor.detach, torch.detach) and args[0].requires_grad:
            if self._calls == len(self.first):
                self.first.append(result.clone())
            held = self.first[self._calls]
            self._calls += 1
            return held.clone() if held.shape == result.shape else result
        return result


def _random_like(vector: Vector, seed: int) -> Vector:
    draw = partial(torch.randn, generator=torch.Generator().manual_seed(seed), dtype=torch.float32)
    return {name: draw(x.shape).to(x.device) for name, x in vector.items()}


def _dot(a: Vector, b: Vector) -> float:
    return sum(float((a[name].double() * x).sum()) for name, x in b.items())


def _norm(vector: Vector) -> float:
    return math.sqrt(_dot(vector, vector))


def _unit(vector: Vector) -> Vector:
    norm = _norm(vector) or 1.0
    return {name: x / norm for name, x in vector.items()}
