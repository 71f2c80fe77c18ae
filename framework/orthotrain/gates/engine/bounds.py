"""What a pass should give, and how far from that rounding alone can take each tensor."""

import dataclasses
import math
import statistics
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from orthotrain.gates.engine.checks import Mismatch
from orthotrain.measures import Measure, located, rms

# The tensors that a pass gave, by name. A gradient's name starts with "grad ".
Observation = dict[str, Tensor]

WHOLE_GRADIENT = "the whole gradient"
FACTOR = 3  # a tensor may be this many times as far off as its yardstick is


@dataclass(frozen=True)
class Target:
    """What a pass should give, and how far off each tensor may be."""

    truth: Observation
    bounds: dict[str, float]  # on the RMS error of each tensor

    def measure(self, name: str, got: Tensor) -> Measure:
        want = self.truth[name]
        if got.shape != want.shape:
            raise Mismatch(f"{name} is {tuple(got.shape)}, not {tuple(want.shape)}")
        error = difference(got, want)
        measure = located(name, rms(error), self.bounds[name], error)
        return measure if measure.holds else dataclasses.replace(measure, size=size_of(want))

    def whole_gradient(self, measures: Iterable[Measure]) -> Measure:
        """All the gradients' measures pooled into one, to show how much a failure matters."""
        parts = [one for one in measures if is_gradient(one.what)]
        counts = [self.truth[one.what].numel() for one in parts]

        def pooled(values: Iterable[float]) -> float:
            squares = (x * x * count for x, count in zip(values, counts, strict=True))
            return math.sqrt(sum(squares) / sum(counts))

        error, bound = pooled(one.error for one in parts), pooled(one.bound for one in parts)
        size = pooled(size_of(self.truth[one.what]) for one in parts)
        return Measure(WHOLE_GRADIENT, error, bound, size=size)

    def compare(self, got: Observation) -> Iterator[Measure]:
        return (self.measure(name, got[name]) for name in self.truth)


def derive_target(
    truth: Observation,
    yardstick: Mapping[str, float],
    *,
    roundings: float,
    neighbours: float,
    sizes: Mapping[str, float] | None = None,  # `sizes_of(truth)`, if the caller has them already
) -> Target:
    """Bounds from `yardstick`, which is each tensor's RMS error in a pass known to be sound.

    That can vanish by chance, so each bound also has a floor: `roundings` times the tensor's own
    size. A gradient that cancels to nothing still carries the rounding of what it was made from,
    so its floor is at least `neighbours` times the size of a typical gradient.
    """
    sizes = sizes or sizes_of(truth)
    gradients = {name: size for name, size in sizes.items() if is_gradient(name)}
    typical = statistics.median(gradients.values())
    bounds = {
        name: FACTOR * yardstick[name]
        + max(roundings * size, neighbours * typical if name in gradients else 0)
        for name, size in sizes.items()
    }
    return Target(truth, bounds)


def add_noise(model: nn.Module, seed: int) -> None:
    """Add noise to the weights.

    Fresh weights hide faults, since they attend evenly, scale by exactly 1, or are 0.
    """
    generator = torch.Generator().manual_seed(seed)
    # A frozen embedding is left alone, since it may be a table of rotations.
    tables = {x.weight for x in model.modules() if isinstance(x, nn.Embedding)}
    learned = (x for x in model.parameters() if x.requires_grad or x not in tables)
    for weight in (x.detach() for x in learned if x.is_floating_point()):
        std = max(weight.shape[1:].numel(), 1) ** -0.5 if weight.ndim > 1 else 0.1
        weight.add_((torch.randn(weight.shape, generator=generator) * std).to(weight))
        weight.copy_(weight.float())  # a float64 model must get the same weights as an fp32 one


def is_gradient(name: str) -> bool:
    return name.startswith("grad ")


def difference(got: Tensor, want: Tensor) -> Tensor:
    """Zero where both have the same infinity or both have NaN, as masked outputs may."""
    error = got - want
    if error.sum().isfinite():
        return error
    return error.where((got != want) & ~(got.isnan() & want.isnan()), 0)


def size_of(x: Tensor) -> float:
    return rms(x.nan_to_num(0, 0, 0))


def sizes_of(observation: Observation) -> dict[str, float]:
    return {name: size_of(x) for name, x in observation.items()}
