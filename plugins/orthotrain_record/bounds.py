"""Measures how far two recordings differ, against how far each differs from its perturbed runs.

Every error, size and bound is a root mean square over one tensor.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from orthotrain_record.injected.tensors import sketch
from orthotrain_record.manifest import PRECISIONS
from orthotrain_record.recording import Recording

MARGIN = 4  # on a measured error, and on the least that rounding can do
FEW = 16  # the noise of a tensor with about this few values is a poor estimate
SENSITIVITY = 3  # a relative error in a gradient moves Adam's update by less than this many times

TOO_LOOSE = 0.5  # a bound above this share of a gradient's size catches almost nothing
HANDLING = {
    "not zeroed": "it is added to the last step's, with no zero_grad between",
    "clipped early": "it is clipped before its last backward pass",
}


@dataclass
class Difference:
    step: int
    kind: str  # gradient, update, buffer, norm, or a setting of the optimizer
    name: str
    error: float
    size: float
    noise: float = 0.0  # with its margin
    count: int = 1
    bound: float = 0.0
    detail: str = ""
    between_ranks: bool = False
    sizes: Sequence[float] = ()  # in each run of the first recording, and then of the second

    @property
    def ratio(self) -> float:
        if self.error == 0:
            return 0.0
        return self.error / self.bound if self.bound > 0 and math.isfinite(self.error) else math.inf


def differences(
    a: Recording, b: Recording, weights: dict[str, str], buffers: dict[str, str], steps: int
) -> list[Difference]:
    """Everything that was compared, with its bound, in the order that training computes it."""
    found: list[Difference] = []
    drifts = torch.zeros(steps + 1, 2, dtype=torch.float64)
    for name, other in weights.items():
        found += _of_weight(a, b, name, other, steps, drifts)
    for name, other in buffers.items():
        found += _of_buffer(a, b, name, other, steps)
    for step in range(1, steps + 1):
        # Updates that were accepted may have left the two further apart than the perturbed runs.
        apart, perturbed = drifts[step - 1].sqrt().tolist()
        growth = max(1.0, apart / perturbed) if perturbed > 0 else 1.0
        _set_bounds([one for one in found if one.step == step], growth, max(a.rounding, b.rounding))
    gradients = [one for one in found if one.kind == "gradient"]
    found = [
        *_between_ranks(a, {name: name for name in weights}, gradients),
        *_between_ranks(b, weights, gradients),
        *_of_handling(a, b, weights, steps),
        *found,
        *_of_norms(a, b, gradients),
        *_of_settings(a, b, weights, steps),
    ]
    order = {"gradient": 0, "update": 2, "buffer": 3}
    return sorted(found, key=lambda one: (one.step, order.get(one.kind, 1)))


def _set_bounds(found: list[Difference], growth: float, rounding: float) -> None:
    # One tensor's noise can be small by luck, so none is taken to be below the typical tensor's.
    shares = sorted(x.noise / x.size for x in found if x.kind == "gradient" and x.size > 0)
    typical = max(shares[len(shares) // 2] if shares else 0.0, MARGIN * rounding)
    fp32, (sums,) = PRECISIONS["fp32"]
    for one in found:
        noise = max(one.noise, typical * one.size) if one.kind == "gradient" else one.noise
        one.bound += growth * noise * (1 + FEW / one.count) + sums * fp32 * one.size


def _noise(recording: Recording, values: list[Tensor]) -> float:
    """What rounding can do to a tensor, from its value in each run of a recording."""
    value, *moved = values
    if len(moved) == 1:  # not scaled back, since the order of a long sum is worth many roundings
        return MARGIN * rms(moved[0] - value)
    up, down = (x - value for x in moved)
    # What is smooth cancels in the sum, which leaves the jumps and the runs' own rounding.
    return MARGIN * rms(up - down) / (2 * recording.moves[0]) + rms(up + down)


def _compared(
    a: Recording,
    b: Recording,
    step: int,
    kind: str,
    name: str,
    ours: list[Tensor],
    theirs: list[Tensor],
) -> Difference:
    x, y = ours[0], theirs[0]
    noise = math.hypot(_noise(a, ours), _noise(b, theirs))
    size = max(rms(x), rms(y))
    found = Difference(step, kind, name, rms(x - y), size, noise, x.numel(), detail=_describe(x, y))
    found.sizes = [rms(one) for one in ours + theirs]
    return found


def _of_weight(
    a: Recording, b: Recording, name: str, other: str, steps: int, drifts: Tensor
) -> Iterator[Difference]:
    """Its gradient and its update at each step. Adds its squared distances to `drifts`."""

    def read(step: int, kind: str) -> list[Tensor]:
        return a.read(step, kind, name) + b.read(step, kind, other)

    if not (a.run.has(1, "weight", name) or b.run.has(1, "weight", other)):
        return
    before, second = read(0, "weight"), len(a.runs)
    count, epsilon = before[0].numel(), max(torch.finfo(x.dtype).eps for x in before)
    # The two runs, and then each with its perturbed ones.
    pairs = [(0, second), *((0, n) for n in range(1, second))]
    pairs += [(second, n) for n in range(second + 1, len(before))]
    margins = [MARGIN if len(one.perturbed) == 1 else 1 for one in (a, b) for _ in one.perturbed]
    histories = [_History() for _ in pairs]
    for step in range(1, steps + 1 if count else 0):
        gradients = [_wide(x) for x in read(step, "gradient")]
        yield _compared(a, b, step, "gradient", name, gradients[:second], gradients[second:])

        after = [_wide(x) for x in read(step, "weight")]
        updates = [new - old for new, old in zip(after, before, strict=True)]
        settings = a.run.facts["settings"].get(f"{step}/{name}", {})
        rate = max(settings.get("lr") or [0.0]) if "betas" in settings else 0.0
        error, *noises = (
            history.unexplained(gradients[i], gradients[j], updates[i], updates[j], rate)
            for history, (i, j) in zip(histories, pairs, strict=True)
        )
        noise = sum(margin * one for margin, one in zip(margins, noises, strict=True))
        x, y, storing = updates[0], updates[second], 2 * epsilon * rms(after[0])
        size = max(rms(x), rms(y))
        yield Difference(step, "update", name, error, size, noise, count, storing, _describe(x, y))

        apart, *moved = (count * rms(after[i] - after[j]) ** 2 for i, j in pairs)
        drifts[step] += torch.tensor([apart, sum(moved)])
        before = after


class _History:
    """The gradients that two runs have given one weight so far.

    Adam divides each gradient by its size, so noise in a tiny one can turn its update round. Each
    value's update may therefore differ by as large a share as its own gradients have.
    """

    def __init__(self) -> None:
        self.error = self.size = self.reach = torch.zeros(())

    def unexplained(
        self, a: Tensor, b: Tensor, a_update: Tensor, b_update: Tensor, rate: float
    ) -> float:
        """`rate` is how far Adam can move a value, even one whose momentum happens to cancel."""
        self.error = self.error.hypot((a - b).abs())
        self.size = self.size.hypot(a.abs().maximum(b.abs()))
        share = (self.error / self.size).nan_to_num()
        self.reach = self.reach.maximum(a_update.abs()).maximum(b_update.abs())
        scale = self.reach.clamp(min=max(rate, rms(a_update)))
        return rms(((a_update - b_update).abs() - SENSITIVITY * share * scale).clamp(min=0))


def _of_buffer(
    a: Recording, b: Recording, name: str, other: str, steps: int
) -> Iterator[Difference]:
    for step in range(1, steps + 1):
        found = a.read(step, "buffer", name) + b.read(step, "buffer", other)
        if len({x.shape for x in found}) > 1:
            yield Difference(step, "buffer", name, math.inf, 1, detail="Its shapes differ.")
        elif found[0].numel():
            wide, second = [_wide(x).nan_to_num(0, 0, 0) for x in found], len(a.runs)
            one = _compared(a, b, step, "buffer", name, wide[:second], wide[second:])
            floats = [x for x in found if x.is_floating_point()]
            one.bound = one.size * max((torch.finfo(x.dtype).eps for x in floats), default=0)
            yield one


def _of_norms(a: Recording, b: Recording, gradients: list[Difference]) -> Iterator[Difference]:
    """A wrong scale, which clipping hides for as long as it acts, and which wide bounds hide."""
    runs, second = a.runs + b.runs, len(a.runs)
    for step in {one.step for one in gradients}:
        parts = [one for one in gradients if one.step == step]
        whole = math.hypot(*(one.size * one.count**0.5 for one in parts))
        share = math.hypot(*(one.bound * one.count**0.5 for one in parts)) / (whole or 1)
        sizes = [math.hypot(*(x.sizes[n] * x.count**0.5 for x in parts)) for n in range(len(runs))]
        norms = [("the gradients", "", sizes)] if step == 1 else []
        clips = [sorted(run.facts["clips"].get(str(step), [])) for run in runs]
        if len(clips[0]) == len(clips[second]):
            acting = (list(x) for x in zip(*clips, strict=False) if max(x[0], x[second]) > 1)
            norms += [("the gradients before clipping", " times its limit", x) for x in acting]
        for name, unit, values in norms if whole else ():
            x, y = values[0], values[second]
            one = Difference(step, "norm", name, abs(x - y), max(x, y), bound=share * max(x, y))
            if step == 1:  # from the same weights, rounding turns a gradient more than it scales it
                moved = (abs(z - (x if n < second else y)) for n, z in enumerate(values))
                one.bound = min(one.bound, max(MARGIN * max(moved), TOO_LOOSE / 2 * one.size))
            one.detail = f"It is {x:.4g}{unit} in {a.name}, and {y:.4g} in {b.name}."
            yield one


def _of_handling(
    a: Recording, b: Recording, weights: dict[str, str], steps: int
) -> Iterator[Difference]:
    """What the recorder saw done to a gradient in one of the two, which needs no bound."""
    for step, (name, other) in itertools.product(range(1, steps + 1), weights.items()):
        ours = a.run.facts["handling"].get(f"{step}/{name}", {})
        theirs = b.run.facts["handling"].get(f"{step}/{other}", {})
        for key in (key for key in ours if theirs.get(key, ours[key]) != ours[key]):
            detail = f"In {(a if ours[key] else b).name}, {HANDLING[key]}."
            yield Difference(step, "gradient", name, math.inf, 1, detail=detail)


def _of_settings(
    a: Recording, b: Recording, weights: dict[str, str], steps: int
) -> Iterator[Difference]:
    """A slightly wrong learning rate moves the weights by less than their rounding."""
    for step in range(1, steps + 1):
        for name, other in weights.items():
            ours = a.run.facts["settings"].get(f"{step}/{name}", {})
            theirs = b.run.facts["settings"].get(f"{step}/{other}", {})
            for key in filter(theirs.__contains__, ours):
                for x, y in zip(ours[key], theirs[key], strict=False):
                    size = max(abs(x), abs(y))
                    one = Difference(step, key, name, abs(x - y), size, bound=2.0**-22 * size)
                    one.detail = f"It is {x:.9g} in {a.name}, and {y:.9g} in {b.name}."
                    yield one


def _between_ranks(
    recording: Recording, names: dict[str, str], gradients: list[Difference]
) -> Iterator[Difference]:
    run = recording.run
    for one in gradients if run.others else []:
        first = _wide(sketch(run.read(one.step, "gradient", names[one.name])))
        key = f"{one.step}/gradient/{names[one.name]}"
        for number, rank in enumerate(run.others, start=1):
            theirs = rank.read(key) if key in rank.index else torch.zeros_like(first)
            error = rms(first - theirs) if theirs.shape == first.shape else math.inf
            detail = f"Ranks 0 and {number} of {recording.name} differ: they don't synchronise."
            yield Difference(
                one.step,
                "gradient",
                one.name,
                error,
                one.size,
                bound=one.bound,
                detail=detail,
                between_ranks=True,
            )


def _describe(a: Tensor, b: Tensor) -> str:
    ours, theirs = rms(a), rms(b)
    if not (math.isfinite(ours) and math.isfinite(theirs)):
        return "It isn't finite."
    if not (ours and theirs):
        return f"It is zero or missing in the {'second' if ours else 'first'} recording."
    cosine = float(((a / ours).conj() * (b / theirs)).real.mean())
    return f"The second is {theirs / ours:.4g} times as large, at a cosine of {cosine:.4f}."


def _wide(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def rms(x: Tensor) -> float:
    wide = torch.complex128 if x.is_complex() else torch.float64
    return float(torch.linalg.vector_norm(x.to(wide))) / math.sqrt(max(x.numel(), 1))
