"""The check of a pass whose random draws can't be read, and so can't be given to the oracle.

Its gradients are compared with finite differences of its own loss, under a fixed seed. That tries
only one direction for each weight, and can't show a wrong forward pass, such as a dropout that
forgets to scale. So its outputs are also compared with the reference's over many seeds, which
catches a fault that shifts their mean or spread by a fair share of their random variation.
"""

import itertools
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from orthotrain import Measure
from orthotrain.gates import FACTOR, FP32_EPSILON, Observation, Target
from orthotrain_modules.copies import SwitchedModel
from orthotrain_modules.rounding import TOO_LOOSE
from orthotrain_modules.subjects import Loss

Vector = dict[str, Tensor]  # a tensor for each of some weights

LARGEST_CHANGE = 2**14  # the most that the first step may change the loss, in units of its noise
STEP_LENGTHS = 8  # the number of step lengths to try, each half the one before
LONGEST_STEP = 0.1  # as a share of the size of the weights that it moves
# A ReLU whose input is near 0 spoils the slope at one point, whereas a fault spoils it everywhere.
# So a slope fails only if it also fails at this many nearby points, which are reached by moving
# each weight by about this share of its value.
NEARBY_POINTS, NEARBY_SHARE = 2, 0.03
AGAINST_DIFFERENCES = "against differences of the loss"
ALL_WEIGHTS = "of all weights"  # names the direction that moves every weight at once
SEEDS = 48
MOST_VALUES = 4096  # of each output
Z_LIMIT = 6  # standard errors; chance exceeds this less than once in a million tests


def check_differences(switched: SwitchedModel, guide: Target) -> list[Measure]:
    """Measure the loss's slope along each weight, wherever it can be found precisely enough.

    `guide` is the reference under other random draws, and its bounds allow for rounding. Each slope
    is taken halfway between the guide's gradient and the pass's own, so that there is still a
    direction when one of them is wrongly zero.
    """
    slopes = _Slopes(switched, guide)
    if broken := [name for name, x in slopes.gradients.items() if not x.isfinite().all()]:
        return [Measure(f"grad {broken[-1]} that isn't finite", math.inf, 0)]
    measures = {group: slopes.measure(group) for group in (*reversed(slopes.weights), ALL_WEIGHTS)}
    for seed in range(1, 1 + NEARBY_POINTS):
        if failing := [group for group, one in measures.items() if one and not one.holds]:
            with slopes.moved(slopes.jitter(NEARBY_SHARE, seed)):
                elsewhere = _Slopes(switched, guide)
                again = {group: elsewhere.measure(group) for group in failing}
            measures |= {group: one for group, one in again.items() if not one or one.holds}
    return [measure for measure in measures.values() if measure]


class _Slopes:
    """The gradient at the present weights, and the loss around them."""

    def __init__(self, switched: SwitchedModel, guide: Target) -> None:
        self.switched, seen = switched, switched.run()
        self.weights = {k: x.detach() for k, x in switched.weights.items() if x.is_floating_point()}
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
            return float(self.switched.run(backward=False).observation["loss"]) - self.loss

    def _slope(
        self, direction: Vector, longest: float, *, claimed: float, slack: float
    ) -> tuple[float, float]:
        """The loss's slope along `direction`, and how far off that may be.

        A long step is distorted by curvature and jumps, and a short one by noise. So this halves
        the step repeatedly, and takes the estimate at which three steps in a row agree best. If the
        first estimate already agrees with `claimed`, it stops there.
        """
        steps = [longest / 2**halvings for halvings in range(STEP_LENGTHS)]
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
        for i in range(1, STEP_LENGTHS - 1):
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

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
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


def sample_outputs(switched: SwitchedModel, first_seed: int) -> Observation:
    """The loss and each output that keeps its shape, as (seeds, values)."""
    own, found = switched.seed, []
    for offset in range(first_seed, first_seed + SEEDS):
        switched.seed = (own + 2 * offset) % 2**64  # ranks have neighbouring seeds
        seen = switched.run(backward=False).observation
        found.append({k: x.flatten()[:: 1 + x.numel() // MOST_VALUES] for k, x in seen.items()})
    switched.seed = own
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
