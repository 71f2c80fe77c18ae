"""Holds a pass's gradients to the differences of its own loss, which is a function under one seed.

This needs no reference, so it serves where the masks can't be read. It is weaker than comparing:
it tries one direction for each weight, and misses what is wrong in forward and backward alike.
"""

import itertools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from orthotrain.gates.engine.bounds import FACTOR, Observation
from orthotrain.gates.subjects.module.references import USELESS
from orthotrain.gates.subjects.module.variants import Variant
from orthotrain.measures import FP32_EPSILON, Measure

LARGEST_CHANGE = 2**14  # of the loss, in units of its own noise; each further step is half the last
STEPS = 8
LONGEST_STEP = 0.1  # as a share of the size of the weights that it moves
ALL = "all weights"


def check_differences(
    variant: Variant,
    guide: Observation,
    watcher: Callable[[], AbstractContextManager[Any]] | None = None,
) -> list[Measure]:
    """Measures of each slope that can be measured well enough to mean something.

    Each direction is between the pass's own gradient and the `guide`'s, so that a gradient of zero
    has one too.
    """
    watched = [watcher()] if watcher else []
    seen = variant.run(*watched)

    def loss_after(moves: dict[str, Tensor]) -> float:
        weights = {name: variant.weights[name].detach() for name in moves}
        kept = {name: x.clone() for name, x in weights.items()}
        for name, move in moves.items():
            weights[name].add_(move)
        loss = variant.run(*([watcher()] if watcher else []), backward=False).observation["loss"]
        for name, x in kept.items():
            weights[name].copy_(x)
        return float(loss)

    generator = torch.Generator().manual_seed(0)

    def noise_like(x: Tensor) -> Tensor:
        return torch.randn(x.shape, generator=generator, dtype=torch.float32).to(x.device)

    weights = {name: x.detach() for name, x in variant.weights.items() if x.is_floating_point()}
    gradients = {name: seen.observation[f"grad {name}"] for name in weights}
    guides = {name: guide[f"grad {name}"] for name in weights}
    if broken := [name for name, x in gradients.items() if not x.isfinite().all()]:
        return [Measure(f"values that aren't finite in grad {broken[-1]}", 1, 0)]
    loss = float(seen.observation["loss"])
    jitters = ({k: x * noise_like(x) * seen.epsilon for k, x in weights.items()} for _ in range(3))
    noise = FP32_EPSILON * abs(loss) + max(abs(loss_after(one) - loss) for one in jitters)

    measures = []
    groups = {name: [name] for name in reversed(weights)} | {ALL: list(weights)}
    for group, names in groups.items():
        direction = _unit(_sum(*(_unit({k: x[k] for k in names}) for x in (gradients, guides))))
        if not _norm(direction):
            direction = _unit({name: noise_like(weights[name]) for name in names})
        slope = _dot(gradients, direction)
        expected = max(abs(slope), abs(_dot(guides, direction)))
        count = sum(weights[name].numel() for name in names)
        step = LONGEST_STEP * max(_norm({name: weights[name] for name in names}), 0.02 * count**0.5)
        step = min(step, LARGEST_CHANGE * noise / expected) if expected and noise else step
        rounding = 4 * seen.epsilon * expected
        measured, bound = _slope(loss_after, direction, step, noise, near=(slope, rounding))
        what = f"grad {group}, against differences of the loss"
        measure = Measure(what, abs(measured - slope), bound + rounding)
        if not measure.holds or measure.bound < USELESS * abs(slope):
            measures.append(measure)
    return measures


def _slope(
    loss_after: Callable[[dict[str, Tensor]], float],
    direction: dict[str, Tensor],
    longest: float,
    noise: float,
    near: tuple[float, float],
) -> tuple[float, float]:
    """The loss's slope along `direction`, and how far off that may be.

    A long step feels curvature and jumps, and a short one noise. The best is where three in a row
    agree most. If the first is `near` the claimed slope already, no more are needed.
    """

    def differences() -> Iterator[tuple[float, float]]:
        for step in (longest / 2**halvings for halvings in range(STEPS)):
            up, down = ({k: x * sign * step for k, x in direction.items()} for sign in (1, -1))
            yield (loss_after(up) - loss_after(down)) / (2 * step), FACTOR * noise / step

    claimed, slack = near
    tried = differences()
    first, first_noise = next(tried)
    if abs(first - claimed) <= first_noise + slack:
        return first, first_noise
    found = [(first, first_noise), *tried]
    estimates = []
    for three in zip(found, found[1:], found[2:], strict=False):
        spread = max(abs(a - b) for (a, _), (b, _) in itertools.combinations(three, 2))
        estimates.append((three[1][0], FACTOR * spread + three[1][1]))
    finite = [one for one in estimates if abs(sum(one)) < torch.inf]
    return min(finite, key=lambda estimate: estimate[1], default=(claimed, torch.inf))


class HoldingDetached(TorchFunctionMode):
    """Gives `.detach()` the values that it had in the first pass, as the gradient takes it to."""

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


def _norm(tensors: dict[str, Tensor]) -> float:
    return float(_dot(tensors, tensors) ** 0.5)


def _dot(a: dict[str, Tensor], b: dict[str, Tensor]) -> float:
    return sum(float((a[name].double() * x).sum()) for name, x in b.items())


def _unit(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    norm = _norm(tensors) or 1.0
    return {name: x / norm for name, x in tensors.items()}


def _sum(a: dict[str, Tensor], b: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name: x + b[name] for name, x in a.items()}
