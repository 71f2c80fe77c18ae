"""The reference pass of a user's model, with no switch on, and the error that rounding may cause.

A float64 pass can't serve as the truth, since many models cast to fp32 inside. Instead the bounds
come from a pair of passes with imitated rounding. The two round in opposite directions, by several
times as much as real rounding does:

- Their difference, scaled back, is what rounding does where the model is smooth.
- Their mean would equal the reference, but for fp32's own rounding and for jumps. A ReLU or a
  router that is near enough to a tie to flip under real rounding flips in one of the two.
"""

import math
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from orthotrain.errors import Declined
from orthotrain.gates.engine.bounds import Target, derive_target, difference, is_gradient, sizes_of
from orthotrain.gates.subjects.module.batches import tensors_in
from orthotrain.gates.subjects.module.draws import NEUTRAL, Draws, Reader, Replay
from orthotrain.gates.subjects.module.rounding import Rounding
from orthotrain.gates.subjects.module.tracing import Tracer
from orthotrain.gates.subjects.module.variants import SMALLEST_FP16, Pass, Recipe, Refused, Variant
from orthotrain.measures import FP32_EPSILON, Measure, largest, rms


class Imitation(NamedTuple):
    magnified: int  # how many times larger than real rounding it is
    pairs: int  # the most pairs to run; a bound is the largest that any of them gives


# In 16 bits a larger magnification would leave the range in which the model is linear. A smaller
# one flips fewer ties, so it takes more pairs.
IN_FP32, IN_16_BITS = Imitation(64, pairs=3), Imitation(4, pairs=8)
# A real rounding error has the same RMS as uniform noise whose range is this share of epsilon.
NOISE_RANGE = 0.72
TOO_LOOSE = 0.5  # a bound above this share of a gradient's size catches almost nothing


class Reference:
    """The pass of a recipe under plain attention, with its own draws or with `draws` replayed."""

    def __init__(
        self,
        recipe: Recipe,
        draws: Draws | None = None,
        *,
        other_way: bool = False,  # passed on to `Replay`
        traces: bool = False,
    ) -> None:
        self.recipe, self.draws, self.other_way, self.traces = recipe, draws, other_way, traces
        self.reader = Reader(recipe.device)
        self.truth, self.replay = self.run(self.reader)
        self.sizes = sizes_of(self.truth.observation)
        self._yardsticks: dict[float, list[dict[str, float]]] = {}

    def run(self, *watchers: Any, size: float = 0, seed: int = 0) -> tuple[Pass, Replay | None]:
        """Run the pass again. With a `size`, imitate rounding errors of that size in it."""
        variant, replay = Variant(self.recipe), None
        inside = [sdpa_kernel(SDPBackend.MATH), *watchers]
        if self.draws is not None:
            inside.append(
                replay := Replay(self.recipe.device, self.draws, other_way=self.other_way)
            )
        if self.draws == NEUTRAL:  # cuDNN's recurrent layers would hide their masks
            inside.append(torch.backends.cudnn.flags(enabled=False, allow_tf32=False))
        if size:
            inside.append(Rounding(variant.model, size, seed))
        return (Tracer(variant) if self.traces else variant).run(*inside), replay

    @cached_property
    def is_finite(self) -> bool:
        seen = self.truth.observation
        return all(
            x.isfinite().all() for name, x in seen.items() if name == "loss" or is_gradient(name)
        )

    @cached_property
    def loss_scale(self) -> float:
        """A power of two that takes the largest gradient near the top of fp16's range."""
        seen = self.truth.observation
        top = self.truth.count * max(largest(x) for name, x in seen.items() if is_gradient(name))
        return min(2.0 ** math.floor(math.log2(2**12 / top)), 2.0**64) if top > 0 else 1.0

    def repeats(self) -> bool:
        """Whether running the pass again still gives the same results."""
        try:
            return all(measure.holds for measure in self.compare(self.run()[0], most_pairs=1))
        except Refused:
            return False

    def compare(self, got: Pass, most_pairs: int | None = None) -> list[Measure]:
        """A measure for each tensor that both passes have.

        If any fails, the pooled gradient too.
        """
        shared = [name for name in self.truth.observation if name in got.observation]
        for pairs in range(1, 1 + (most_pairs or self.imitation(got).pairs)):
            target = self.target(got, pairs)
            measures = [target.measure(name, got.observation[name]) for name in shared]
            if all(measure.holds for measure in measures):
                return measures
        return [*measures, target.whole_gradient(measures)]

    def imitation(self, got: Pass) -> Imitation:
        return IN_FP32 if self._epsilon(got) <= FP32_EPSILON else IN_16_BITS

    def _epsilon(self, got: Pass) -> float:
        return max(got.epsilon, self.truth.epsilon, self.reader.epsilon)

    def is_conclusive(self, measures: list[Measure]) -> bool:
        """Whether any gradient's bound is tight enough to catch a fault."""
        gradients = (measure for measure in measures if is_gradient(measure.what))
        return any(one.bound < TOO_LOOSE * self.sizes[one.what] for one in gradients)

    def target(self, got: Pass, pairs: int) -> Target:
        epsilon, larger = self._epsilon(got), self.imitation(got).magnified
        known = self._yardsticks.setdefault(epsilon, [])
        while len(known) < pairs:
            known.append(self._yardstick(epsilon, larger, seed=len(known)))
        truth = self.truth.observation
        yardstick = {name: max(one.get(name, 0.0) for one in known[:pairs]) for name in truth}
        terms = max((x.numel() for _, x in tensors_in(self.recipe.batch)), default=1)
        summing = (4 + terms**0.5) * FP32_EPSILON
        target = derive_target(
            truth, yardstick, roundings=epsilon + summing, neighbours=summing, sizes=self.sizes
        )
        for name in filter(is_gradient, truth):
            target.bounds[name] += got.underflow * terms**0.5
        target.bounds["loss"] += SMALLEST_FP16 if got.underflow else 0
        return target

    def _yardstick(self, epsilon: float, larger: int, seed: int) -> dict[str, float]:
        """Each tensor's error in one pair of passes with imitated rounding.

        It is empty if the rounding changed the model's random draws, since a bound must never be
        wide enough to cover different masks.
        """
        sides = []
        for sign in 1, -1:
            try:
                seen, replay = self.run(size=sign * larger * NOISE_RANGE * epsilon, seed=seed)
            except Refused as refusal:
                message = f"no bound can be derived, since with imitated rounding {refusal}"
                raise Declined(message) from refusal
            if seen.generators != self.truth.generators or (replay and not replay.complete):
                return {}
            sides.append(seen.observation)
        yardstick = {}
        for name, want in self.truth.observation.items():
            if all(name in side and side[name].shape == want.shape for side in sides):
                up, down = (difference(side[name], want) for side in sides)
                error = rms(up - down) / (2 * larger) + rms(up + down) / 2
                yardstick[name] = error if math.isfinite(error) else 0.0
        return yardstick
