"""The expected results of a forward and backward pass, and the error that rounding may cause."""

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
FACTOR = 3  # a tensor's error may be this many times the yardstick's


@dataclass(frozen=True)
class Target:
    """The tensors that a pass should give, and the error that is allowed in each."""

    truth: Observation
    bounds: dict[str, float]  # on the RMS error of each tensor

    @classmethod
    def derive(
        cls,
        truth: Observation,
        yardstick: Mapping[str, float],
        *,
        roundings: float,
        neighbours: float,
        sizes: Mapping[str, float] | None = None,  # of `truth`, if the caller has them already
    ) -> "Target":
        """Derive bounds from `yardstick`, each tensor's RMS error in a pass known to be correct.

        That error can be zero by chance, so each bound also has a floor of `roundings` times the
        tensor's own size. A gradient whose terms cancel still carries their rounding errors, so its
        floor is at least `neighbours` times the size of a typical gradient.
        """
        sizes = sizes or {name: size_of(x) for name, x in truth.items()}
        typical = statistics.median(size for name, size in sizes.items() if is_gradient(name))
        bounds = {
            name: FACTOR * yardstick[name]
            + max(roundings * size, neighbours * typical if is_gradient(name) else 0)
            for name, size in sizes.items()
        }
        return cls(truth, bounds)

    def measure(self, name: str, got: Tensor) -> Measure:
        want = self.truth[name]
        if got.shape != want.shape:
            raise Mismatch(f"{name} is {tuple(got.shape)}, not {tuple(want.shape)}")
        error = difference(got, want)
        measure = located(name, rms(error), self.bounds[name], error)
        return measure if measure.holds else dataclasses.replace(measure, size=size_of(want))

    def whole_gradient(self, measures: Iterable[Measure]) -> Measure:
        """Pool the measures of all gradients into one, which shows how much a failure matters."""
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


def add_noise(model: nn.Module, seed: int, device: torch.device | None = None) -> None:
    """Add noise to the weights. It is drawn on `device`, or else on the CPU.

    Freshly initialised weights hide faults: attention is almost uniform, norms scale by exactly 1,
    and biases are 0.
    """
    generator = torch.Generator(device or "cpu").manual_seed(seed)
    # A frozen embedding is left alone, since it may be a table of rotations.
    tables = {x.weight for x in model.modules() if isinstance(x, nn.Embedding)}
    learned = (x for x in model.parameters() if x.requires_grad or x not in tables)
    for weight in (x.detach() for x in learned if x.is_floating_point()):
        std = max(weight.shape[1:].numel(), 1) ** -0.5 if weight.ndim > 1 else 0.1
        noise = torch.randn(weight.shape, generator=generator, device=generator.device)
        weight.add_((noise * std).to(weight))
        weight.copy_(weight.float())  # a float64 model must get the same weights as an fp32 one


def is_gradient(name: str) -> bool:
    return name.startswith("grad ")


def difference(got: Tensor, want: Tensor) -> Tensor:
    """`got - want`, with zero where both have NaN or the same infinity, as masked outputs may."""
    error = got - want
    if error.sum().isfinite():
        return error
    return error.where((got != want) & ~(got.isnan() & want.isnan()), 0)


def size_of(x: Tensor) -> float:
    return rms(x.nan_to_num(0, 0, 0))
