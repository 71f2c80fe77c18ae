"""The oracle for any model: its own pass with no switch on, and bounds from imitated rounding.

A float64 pass can't serve as the truth, since many models cast to fp32 inside. Instead the bounds
come from a pair of passes with imitated rounding. The two round in opposite directions, by several
times as much as real rounding does:

- Their difference, scaled back, is what rounding does where the model is smooth.
- Their mean would equal the reference, but for fp32's own rounding and for jumps. A ReLU or a
  router that is near enough to a tie to flip under real rounding flips in one of the two.
"""

import functools
import math
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode

from orthotrain import Declined, Measure
from orthotrain.gates import (
    FACTOR,
    FP32_EPSILON,
    NEUTRAL,
    Cache,
    Comparison,
    Draws,
    Target,
    all_hold,
    difference,
    in_backward,
    is_gradient,
    largest,
    rms,
    size_of,
)
from orthotrain_modules.batches import tensors_in
from orthotrain_modules.copies import SMALLEST_FP16, Blueprint, Pass, Refused, SwitchedModel
from orthotrain_modules.draws import MaskReplay, PassReader
from orthotrain_modules.traces import Tracer


class Imitation(NamedTuple):
    magnified: int  # how many times larger than real rounding it is
    pairs: int  # the most pairs to run; a bound is the largest that any of them gives


# In 16 bits a larger magnification would leave the range in which the model is linear. A smaller
# one flips fewer ties, so it takes more pairs.
IN_FP32, IN_16_BITS = Imitation(64, pairs=3), Imitation(4, pairs=8)
# A real rounding error has the same RMS as uniform noise whose range is this share of epsilon.
NOISE_RANGE = 0.72
HIDDEN = 1e-4  # a weight matrix's gradient below this share of the largest may be lost in 16 bits
TOO_LOOSE = 0.5  # a bound above this share of a gradient's size catches almost nothing
# Operators that copy or choose among values, and so round nothing. Some are followed by a test for
# equality, which a moved value would fail.
_EXACT = frozenset(
    """
    _to_copy abs adaptive_max_pool2d adaptive_max_pool3d amax amin aminmax cat ceil clamp clamp_max
    clamp_min clone constant_pad_nd copy cummax cummin embedding fill flip floor gather hardtanh
    index index_copy index_put index_select kthvalue masked_fill masked_scatter masked_select max
    max_pool2d_with_indices max_pool3d_with_indices maximum median min minimum neg relu repeat roll
    round scatter scatter_reduce select_backward sgn sign slice_backward sort stack
    threshold_backward topk tril triu trunc where zero
    """.split()  # noqa: SIM905
)
_FLOATS = {torch.bfloat16, torch.half, torch.float, torch.double, torch.cfloat, torch.cdouble}
_SPARE = 4099  # extra random factors, so that each tensor can start at a different one


class RoundingOracle:
    """A blueprint's pass under plain attention, with its own draws or with `draws` replayed."""

    def __init__(
        self, blueprint: Blueprint, draws: Draws | None = None, *, other_way: bool = False
    ) -> None:
        self.blueprint, self.draws, self.other_way = blueprint, draws, other_way
        self.reader = PassReader(blueprint.device)
        self.truth, self.replay = self.run(self.reader)
        self.sizes = {name: size_of(x) for name, x in self.truth.observation.items()}
        self._yardsticks: dict[float, list[dict[str, float]]] = {}
        self._effects = Cache()

    def run(self, *watchers: Any, size: float = 0, seed: int = 0) -> tuple[Pass, MaskReplay | None]:
        """Run the pass again. With a `size`, imitate rounding errors of that size in it."""
        switched, replay = SwitchedModel(self.blueprint), None
        inside = [sdpa_kernel(SDPBackend.MATH), *watchers]
        if self.draws is not None:
            replay = MaskReplay(self.blueprint.device, self.draws, other_way=self.other_way)
            inside.append(replay)
        if self.draws == NEUTRAL:  # cuDNN's recurrent layers would hide their masks
            inside.append(torch.backends.cudnn.flags(enabled=False, allow_tf32=False))
        if size:
            inside.append(_Rounding(switched.model, size, seed))
        return (Tracer(switched) if self.blueprint.traced else switched).run(*inside), replay

    @property
    def follows_draws(self) -> bool:
        """Whether every draw of the pass was replaced."""
        return bool(self.replay and self.replay.complete) and not self.truth.drew_on_host

    @cached_property
    def is_finite(self) -> bool:
        tensors = self.truth.observation["loss"], *self.truth.gradients.values()
        return all(x.isfinite().all() for x in tensors)

    @property
    def has_gradient(self) -> bool:
        return any(self.sizes[name] for name in self.truth.gradients)

    @property
    def hides_a_branch(self) -> bool:
        """Whether some layer gets next to no gradient, as behind a layer scale or a zero weight."""
        sizes = [self.sizes[name] for name, x in self.truth.gradients.items() if x.ndim > 1]
        return min(sizes, default=0) < HIDDEN * max(sizes, default=0)

    @cached_property
    def loss_scale(self) -> float:
        """A power of two that takes the largest gradient near the top of fp16's range."""
        top = self.truth.count * max(map(largest, self.truth.gradients.values()))
        return min(2.0 ** math.floor(math.log2(2**12 / top)), 2.0**64) if top > 0 else 1.0

    def repeats(self) -> bool:
        """Whether running the pass again still gives the same results."""
        try:
            return all_hold(self.compare(self.run()[0], most_pairs=1))
        except Refused:
            return False

    def compare(self, got: Pass, most_pairs: int | None = None) -> list[Measure]:
        """A measure for each tensor that both passes have, and if any fails, a pooled one."""
        shared = [name for name in self.truth.observation if name in got.observation]
        for pairs in range(1, 1 + (most_pairs or self.imitation(got).pairs)):
            target = self.target(got, pairs, rounding_only=pairs == 1)  # which mostly suffices
            measures = [target.measure(name, got.observation[name]) for name in shared]
            if all_hold(measures):
                return measures
        return [*measures, target.whole_gradient(measures)]

    def judge(self, got: Pass) -> Comparison:
        measures = self.compare(got)
        tensors = got.observation, self.truth.observation
        if not all_hold(measures) and self.imitation(got) == IN_16_BITS:
            # If rounding moves the gradient by more than its size, the model is far from linear,
            # and a few imitations bound nothing. Only a value that isn't finite is then a fault.
            whole = measures[-1]
            if whole.size and whole.bound > FACTOR * whole.size and math.isfinite(whole.error):
                sure = [one for one in measures if one.holds or not math.isfinite(one.error)]
                return Comparison(sure, [], False, tensors)
        gradients = (measure for measure in measures if is_gradient(measure.what))
        conclusive = any(one.bound < TOO_LOOSE * self.sizes[one.what] for one in gradients)
        return Comparison(measures, [], conclusive, tensors)

    def imitation(self, got: Pass) -> Imitation:
        return IN_FP32 if self._epsilon(got) <= FP32_EPSILON else IN_16_BITS

    def _epsilon(self, got: Pass) -> float:
        return max(got.epsilon, self.truth.epsilon, self.reader.epsilon)

    def target(self, got: Pass, pairs: int, *, rounding_only: bool = False) -> Target:
        epsilon, magnified = self._epsilon(got), self.imitation(got).magnified
        known = self._yardsticks.setdefault(epsilon, [])
        while len(known) < pairs:
            known.append(self._yardstick(epsilon, magnified, seed=len(known)))
        truth = self.truth.observation
        yardstick = {name: max(one.get(name, 0.0) for one in known[:pairs]) for name in truth}
        terms = max((x.numel() for _, x in tensors_in(self.blueprint.batch)), default=1)
        summing = (4 + terms**0.5) * FP32_EPSILON
        target = Target.derive(
            truth, yardstick, roundings=epsilon + summing, neighbours=summing, sizes=self.sizes
        )
        for name in self.truth.gradients:
            target.bounds[name] += got.underflow * terms**0.5
        for name, error in () if rounding_only else self._beyond_rounding(got):
            target.bounds[name] += FACTOR * error
        target.bounds["loss"] += SMALLEST_FP16 if got.underflow else 0
        return target

    def _beyond_rounding(self, got: Pass) -> Iterator[tuple[str, float]]:
        """The errors that 16 bits cause in gradients, besides the rounding of each result."""
        if got.underflow:  # no loss scale suits gradients that differ greatly in size
            yield from self._effect(_Underflow, got.underflow * self.truth.count).items()
        is_bf16 = self._epsilon(got) >= torch.finfo(torch.bfloat16).eps
        if self.blueprint.device.type == "cpu" and (is_bf16 or got.underflow):
            drift = self._effect(_NormSums, torch.bfloat16 if is_bf16 else torch.float16)
            yield from ((name, x) for name, x in drift.items() if name not in got.in_fp32)

    def _effect(self, mode: Callable[[Any], TorchDispatchMode], setting: Any) -> dict[str, float]:
        """How far each gradient moves when the pass runs under `mode(setting)`."""

        def run() -> dict[str, float]:
            seen = self.run(mode(setting))[0].observation
            errors = {name: rms(seen[name] - x) for name, x in self.truth.gradients.items()}
            return {name: x for name, x in errors.items() if math.isfinite(x)}

        return self._effects.get((mode, setting), run)

    def _yardstick(self, epsilon: float, magnified: int, seed: int) -> dict[str, float]:
        """Each tensor's error in one pair of passes with imitated rounding.

        It is empty if the rounding changed the model's random draws, since a bound must never be
        wide enough to cover different masks.
        """
        sides = []
        for sign in 1, -1:
            try:
                seen, replay = self.run(size=sign * magnified * NOISE_RANGE * epsilon, seed=seed)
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
                error = rms(up - down) / (2 * magnified) + rms(up + down) / 2
                yardstick[name] = error if math.isfinite(error) else 0.0
        return yardstick


class _Rounding(TorchDispatchMode):
    """Multiplies each weight and each result by 1 + `size` × a random number within ±1/2.

    Two of these with one `seed` and opposite sizes move everything in opposite directions.
    Only values that depend on the weights are moved. A constant, such as a table of angles, needs
    no rounding, so a model that lets autocast round one gets no allowance for that.
    """

    supports_higher_order_operators = True

    def __init__(self, model: nn.Module, size: float, seed: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.size, self.seed, self._moves = size, seed, 0
        self._factors: dict[torch.device, Tensor] = {}
        self._varying: set[int] = set()  # the storages whose values depend on the weights
        for weight in _floats_in(model.parameters()):
            self._move(weight.detach())
            self._varying.add(_storage(weight))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        kind = _kind_of(func)
        if kind.is_view:
            return result
        given = {_storage(x) for x in _floats_in((*args, *(kwargs or {}).values()))}
        varies = not kind.takes_only_a_shape and not given.isdisjoint(self._varying)
        for y in _floats_in((result,)):
            storage = _storage(y)
            if storage in given and not (kind.writes and varies):  # it only aliases an input
                continue
            if not varies:
                self._varying.discard(storage)  # its memory may have held another tensor
                continue
            self._varying.add(storage)
            if kind.rounds and 0 not in y.stride():
                self._move(y)
        if varies and func is torch.ops.aten._softmax_backward_data.default:
            # Fused attention takes each row's mean from its own rounded output, so a whole row
            # shares one error, which doesn't average out.
            upstream, shares, dim = args[:3]
            mean = (upstream * shares).sum(dim, keepdim=True)
            self._move(moved := mean.clone())
            result += shares * (mean - moved)
        return result

    def _move(self, x: Tensor) -> None:
        factors = self._factors.get(x.device)
        if factors is None or len(factors) < x.numel() + _SPARE:
            generator = torch.Generator(x.device).manual_seed(self.seed)
            factors = torch.empty(2 * x.numel() + _SPARE, dtype=torch.float32, device=x.device)
            with torch._C._DisableTorchDispatch():  # `DrawReplay` must not see this draw
                factors.uniform_(
                    1 - abs(self.size) / 2, 1 + abs(self.size) / 2, generator=generator
                )
            self._factors[x.device] = factors = factors if self.size > 0 else 2 - factors
        self._moves += 1
        start = self._moves * 1543 % _SPARE
        factors = factors[start : start + x.numel()].view(x.shape)
        # A mask is the type's lowest number. Moved to -inf, a wholly masked row would give NaN.
        x.mul_(factors.where(x.abs() < torch.finfo(x.dtype).max / 2, 1))


class _Underflow(TorchDispatchMode):
    """Rounds each result of backward to a multiple of `smallest`."""

    supports_higher_order_operators = True

    def __init__(self, smallest: float) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.smallest = smallest

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, kind = func(*args, **(kwargs or {})), _kind_of(func)
        if in_backward() and kind.rounds and not (kind.is_view or kind.takes_only_a_shape):
            for y in _floats_in((result,)):
                if y.is_floating_point() and 0 not in y.stride():
                    tiny = y.abs() < self.smallest / FP32_EPSILON  # the rest can't be moved by it
                    y.copy_(torch.where(tiny, (y / self.smallest).round() * self.smallest, y))
        return result


class _NormSums(TorchDispatchMode):
    """Takes LayerNorm's weight and bias gradients from the CPU's kernel for `dtype`.

    That kernel adds up the rows in 16 bits, with a rounding for each.
    """

    supports_higher_order_operators = True

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.dtype = dtype

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func is not torch.ops.aten.native_layer_norm_backward.default:
            return result
        upstream, x, *others = args
        if x.dtype != torch.float32 or not (scale := largest(upstream)):
            return result
        sums = func((upstream / scale).to(self.dtype), x.to(self.dtype), *others)[1:]
        return result[0], *(None if y is None else y.float() * scale for y in sums)


class _Kind(NamedTuple):
    is_view: bool
    takes_only_a_shape: bool
    writes: bool  # to one of its arguments
    rounds: bool


@functools.cache
def _kind_of(func: Any) -> _Kind:
    name, schema = func.__name__.partition(".")[0], getattr(func, "_schema", None)
    return _Kind(
        is_view=getattr(func, "is_view", False),
        takes_only_a_shape=name.endswith("_like") or name.startswith("new_"),
        writes=schema is not None and schema.is_mutable,
        rounds=name.removesuffix("_") not in _EXACT,
    )


def _floats_in(values: Iterable[Any]) -> Iterator[Tensor]:
    """The plain, dense tensors of 16 bits or more among an operator's arguments or results."""
    for x in values:
        if type(x) in (tuple, list):
            yield from _floats_in(x)
        elif type(x) in (Tensor, nn.Parameter) and x.dtype in _FLOATS and _is_dense(x):
            yield x


def _is_dense(x: Tensor) -> bool:
    return x.layout == torch.strided and not x.is_nested


def _storage(x: Tensor) -> int:
    return x.untyped_storage().data_ptr()
