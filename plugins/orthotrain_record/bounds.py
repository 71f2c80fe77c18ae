"""Measures how far two recordings differ, against how far each differs from its perturbed run.

Every error, size and bound is a root mean square over one tensor.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from orthotrain_record.injected.tensors import sketch
from orthotrain_record.manifest import NOISE
from orthotrain_record.recording import Recording, Run

MARGIN = 4  # a bound is this many times the noise that was measured
FEW = 16  # the noise of a tensor with about this few values is a poor estimate
SENSITIVITY = 3  # a relative error in a gradient moves Adam's update by less than this many times


@dataclass
class Difference:
    step: int
    kind: str  # gradient, update, buffer, norm, or a setting of the optimizer
    name: str
    error: float
    size: float
    noise: float = 0.0
    count: int = 1
    bound: float = 0.0
    detail: str = ""
    between_ranks: bool = False

    @property
    def ratio(self) -> float:
        if self.error == 0:
            return 0.0
        return self.error / self.bound if self.bound > 0 and math.isfinite(self.error) else math.inf


def differences(
    a: Recording, b: Recording, weights: dict[str, str], buffers: dict[str, str], steps: int
) -> list[Difference]:
    """Everything that was compared, with its bound, in the order that training computes it."""
    runs = a.run, b.run, a.perturbed, b.perturbed
    found: list[Difference] = []
    drifts = torch.zeros(steps + 1, 2, dtype=torch.float64)
    for name, other in weights.items():
        found += _of_weight(runs, (name, other) * 2, steps, drifts)
    for name, other in buffers.items():
        found += _of_buffer(runs, (name, other) * 2, steps)
    for step in range(1, steps + 1):
        # Updates that were accepted may have left the two further apart than the perturbed runs.
        apart, perturbed = drifts[:step].sum(0).sqrt().tolist()
        growth = max(1.0, apart / perturbed) if perturbed > 0 else 1.0
        _set_bounds([one for one in found if one.step == step], growth)
    gradients = [one for one in found if one.kind == "gradient"]
    found = [
        *_between_ranks(a, {name: name for name in weights}, gradients),
        *_between_ranks(b, weights, gradients),
        *found,
        *_of_clipping(a, b, gradients),
        *_of_settings(a, b, weights, steps),
    ]
    order = {"gradient": 0, "update": 2, "buffer": 3}
    return sorted(found, key=lambda one: (one.step, order.get(one.kind, 1)))


def _set_bounds(found: list[Difference], growth: float) -> None:
    # One tensor's noise can be small by luck, so none is taken to be below the typical tensor's.
    shares = sorted(x.noise / x.size for x in found if x.kind == "gradient" and x.size > 0)
    typical = shares[len(shares) // 2] if shares else 0.0
    for one in found:
        noise = max(one.noise, typical * one.size) if one.kind == "gradient" else one.noise
        one.bound += MARGIN * growth * noise * (1 + FEW / one.count) + NOISE["fp32"] * one.size


def _of_weight(
    runs: tuple[Run, ...], names: tuple[str, ...], steps: int, drifts: Tensor
) -> Iterator[Difference]:
    """Its gradient and its update at each step. Adds their squared errors to `drifts`."""

    def read(step: int, kind: str) -> list[Tensor]:
        return [run.read(step, kind, name) for run, name in zip(runs, names, strict=True)]

    if not any(run.has(1, "weight", name) for run, name in zip(runs, names, strict=True)):
        return
    before = read(0, "weight")
    count, epsilon = before[0].numel(), max(torch.finfo(x.dtype).eps for x in before)
    pairs = (0, 1), (0, 2), (1, 3)  # the two runs, and each with its perturbed run
    histories = [_History() for _ in pairs]
    for step in range(1, steps + 1 if count else 0):
        gradients, after = [_wide(x) for x in read(step, "gradient")], read(step, "weight")
        error, *noises = (rms(gradients[i] - gradients[j]) for i, j in pairs)
        size = max(map(rms, gradients[:2]))
        one = Difference(step, "gradient", names[0], error, size, math.hypot(*noises), count)
        one.detail = _describe(*gradients[:2])
        yield one

        updates = [_wide(new) - _wide(old) for new, old in zip(after, before, strict=True)]
        error, *noises = (
            history.unexplained(gradients[i], gradients[j], updates[i], updates[j])
            for history, (i, j) in zip(histories, pairs, strict=True)
        )
        size, storing = max(map(rms, updates[:2])), 2 * epsilon * rms(after[0])
        one = Difference(step, "update", names[0], error, size, math.hypot(*noises), count, storing)
        one.detail = _describe(*updates[:2])
        yield one

        apart, *moved = (count * rms(updates[i] - updates[j]) ** 2 for i, j in pairs)
        drifts[step] += torch.tensor([apart, sum(moved)])
        before = after


class _History:
    """The gradients that two runs have given one weight so far.

    Adam divides each gradient by its size, so noise in a tiny one can turn its update round. Each
    value's update may therefore differ by as large a share as its own gradients have.
    """

    def __init__(self) -> None:
        self.error = self.size = torch.zeros(())

    def unexplained(self, a: Tensor, b: Tensor, a_update: Tensor, b_update: Tensor) -> float:
        self.error = self.error.hypot((a - b).abs())
        self.size = self.size.hypot(a.abs().maximum(b.abs()))
        share = (self.error / self.size).nan_to_num()
        scale = a_update.abs().maximum(b_update.abs()).clamp(min=rms(a_update))
        return rms(((a_update - b_update).abs() - SENSITIVITY * share * scale).clamp(min=0))


def _of_buffer(runs: tuple[Run, ...], names: tuple[str, ...], steps: int) -> Iterator[Difference]:
    for step in range(1, steps + 1):
        found = [run.read(step, "buffer", name) for run, name in zip(runs, names, strict=True)]
        if len({x.shape for x in found}) > 1:
            yield Difference(step, "buffer", names[0], math.inf, 1, detail="Its shapes differ.")
        elif found[0].numel():
            a, b, a_moved, b_moved = (_wide(x).nan_to_num(0, 0, 0) for x in found)
            floats = [x for x in found if x.is_floating_point()]
            size, noise = max(rms(a), rms(b)), math.hypot(rms(a - a_moved), rms(b - b_moved))
            storing = size * max((torch.finfo(x.dtype).eps for x in floats), default=0)
            error, count = rms(a - b), a.numel()
            yield Difference(
                step, "buffer", names[0], error, size, noise, count, storing, _describe(a, b)
            )


def _of_clipping(a: Recording, b: Recording, gradients: list[Difference]) -> Iterator[Difference]:
    """Clipping hides a wrong scale for as long as it acts, which early in training is always."""
    for step in {one.step for one in gradients}:
        ours, theirs = (x.run.facts["clips"].get(str(step), []) for x in (a, b))
        parts = [one for one in gradients if one.step == step]
        whole = math.hypot(*(one.size * one.count**0.5 for one in parts))
        bound = math.hypot(*(one.bound * one.count**0.5 for one in parts))
        if len(ours) != len(theirs) or not whole:
            continue
        for x, y in zip(sorted(ours), sorted(theirs), strict=True):
            if (size := max(x, y)) > 1:
                one = Difference(step, "norm", "the gradients before clipping", abs(x - y), size)
                one.bound = size * bound / whole
                one.detail = f"It is {x:.4g} times its limit in {a.name}, and {y:.4g} in {b.name}."
                yield one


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
            error = rms(first - rank.read(key) if key in rank.index else first)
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
