"""The judge of an op's call: what the call should give, and how far from that it may be.

Conformance, preflight, audits and replays all get their errors and bounds here. A call is compared
a piece at a time, so that its reference fits in memory. A conformance case is a single piece.
"""

import dataclasses
import inspect
import itertools
import math
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from orthotrain.errors import UsageError
from orthotrain.gates.calls import rounding
from orthotrain.gates.calls.context import References
from orthotrain.gates.calls.evaluation import (
    MakeUpstream,
    Results,
    Upstream,
    differentiable,
    drawn_mask,
    forward,
    gradients,
    leaf,
    map_named,
    require_alike,
    under_mask,
)
from orthotrain.gates.calls.recorder import RecordedCall
from orthotrain.gates.engine.bounds import is_gradient
from orthotrain.gates.engine.checks import Mismatch
from orthotrain.gates.engine.culprits import Departure
from orthotrain.measures import FP32_EPSILON, Measure, is_wide_float, largest_finite
from orthotrain.ops import BUILT_IN_OPS
from orthotrain.ops.contract import Exact, Op
from orthotrain.ops.inputs import Call
from orthotrain.ops.pieces import Piece, Region, tiles
from orthotrain.registry import Ops, Registry
from orthotrain.training.memory import capacity

OUTPUT_FACTOR, GRADIENT_FACTOR = 2, 3  # times the yardstick's own error
LEAST_ELEMENTS, MOST_ELEMENTS = 1 << 21, 1 << 26  # in a piece's largest tensor
BYTES_PER_ELEMENT = 128  # what a piece's float64 tensors and their gradients take together
TURNS = 4  # an audit that compares only some pieces takes one in this many
# A result that is past its bound is measured again with this many samples, in turn. It gets no more
# once it is `HOPELESS` times past, or if it has more than `MOST_SAMPLED` values.
SAMPLES, HOPELESS, MOST_SAMPLED = (6, 32), 30, 1 << 20
SAMPLE_FACTOR = 2  # times the furthest sample's error

Nudge = Callable[[Tensor], Tensor]


@dataclass
class Expectation:
    """What a call, or one piece of a call, should give."""

    op: Op
    call: Call
    upstream: Upstream
    yardstick: Results  # of the reference in the working dtype
    exact: Exact
    piece: Piece = field(default_factory=Piece)
    # By result, the error that any correct implementation may have, however small the yardstick's.
    floors: dict[str, Tensor | float] = field(default_factory=dict)
    slack: dict[str, float] = field(default_factory=dict)  # what a case adds to each bound
    ties: bool = False  # whether the call has ties on purpose
    samples: list[Results] = field(default_factory=list)  # see rounding.py
    ranked: list[Tensor] = field(default_factory=list)  # by the yardstick, once there are samples

    @property
    def outputs(self) -> Results:
        return {name: y for name, y in self.yardstick.items() if not is_gradient(name)}


class Judge:
    """Compares calls of `ops` with their references.

    To judge records, create it after the pass that made them, since it sizes its pieces to fit the
    memory that the pass has freed. With a `turn`, it compares only one in every `TURNS` pieces of
    a call, unless the pieces overlap.
    """

    def __init__(self, ops: Ops, registry: Registry, *, turn: int | None = None) -> None:
        self.ops, self.elements, self.turn = ops, LEAST_ELEMENTS, turn
        if ops.device.type == "cuda":  # on a GPU, small pieces would spend their time on launches
            peak = torch.cuda.max_memory_allocated(ops.device)
            fitting = (peak - torch.cuda.memory_allocated(ops.device)) // BYTES_PER_ELEMENT
            self.elements = min(max(fitting, LEAST_ELEMENTS), MOST_ELEMENTS)
        kinds = {op: one.computes_in for op, one in ops.implementations.items()}
        self.coarse = {op: kind for op, kind in kinds.items() if kind}
        self.truth = References(registry, ops.device, torch.float64, None)
        self.yardstick = References(registry, ops.device, ops.dtype, None, self.coarse)
        self._sampler = partial(References, registry, ops.device, torch.float32, None, self.coarse)

    def expect(
        self, op: Op, call: Call, upstream: MakeUpstream, *, cancelling: bool = True
    ) -> Expectation:
        """Run the references. They get copies, so `call` stays as it is.

        With `cancelling`, an op that has no floors of its own is allowed the change that comes from
        rounding each input once more. That dominates where terms cancel.
        """
        yardstick, given = _run_reference(self.yardstick, op, call.map(leaf), upstream)
        expected = Expectation(op, call, given, yardstick, exact := self._exactly(op, call, given))
        if op.floors:
            expected.floors = dict(op.floors(exact))
        elif cancelling:
            nudged = self._exactly(op, call, given, _half_rounding(exact.epsilon)).tensors
            floats = (name for name, x in nudged.items() if is_wide_float(x))
            expected.floors = {name: nudged[name] - exact.tensors[name] for name in floats}
        return expected

    def _exactly(
        self,
        op: Op,
        call: Call,
        upstream: Upstream,
        nudge: Nudge | None = None,
    ) -> Exact:
        """The reference in float64. `nudge` may move each of its inputs, in place."""

        def widen(x: Tensor) -> Tensor:
            if not is_wide_float(x):
                return leaf(x)
            wide = x.detach().to(torch.float64, copy=True)
            return leaf(x, nudge(wide) if nudge else wide)

        dtype = self.ops.dtype
        call = call.map(widen).map(lambda t: torch.float64 if t == dtype else t, torch.dtype)
        wide = tree_map_only(Tensor, widen, upstream)
        results, _ = _run_reference(
            self.truth, op, call.map(leaf) if op.writes else call, lambda _: wide
        )
        tensors = {name: x for name, x in results.items() if isinstance(x, Tensor)}
        arguments = call.map(Tensor.detach).named(op.reference)
        return Exact(arguments, wide, tensors, dtype, self._computes_in(op))

    def _computes_in(self, op: Op) -> str | None:
        return next((self.coarse[x] for x in (op.name, *op.parts) if x in self.coarse), None)

    def _sampled(self, expected: Expectation, count: int) -> Expectation:
        """The expectation with its first `count` samples. It keeps those that it makes."""
        if count and not expected.samples:
            with rounding.Rankings(expected.ranked):
                forward(getattr(self.yardstick, expected.op.name), expected.call.map(leaf))
        expected.samples += (self._sample(expected, n) for n in range(len(expected.samples), count))
        return dataclasses.replace(expected, samples=expected.samples[:count])

    def _sample(self, expected: Expectation, number: int) -> Results:
        exact, dtype = expected.exact, self.ops.dtype
        # A value that jumps must meet every rounding that a kernel may make. Errors are doubled.
        jumps = not all(map(is_wide_float, exact.tensors.values()))
        move = rounding.jitter(number, exact.epsilon * (1 if jumps else 1 / 4))
        call = expected.call.map(move).map(
            lambda x: torch.float32 if x == dtype else x, torch.dtype
        )
        references = self._sampler(rounding.dither(number))
        upstream = tree_map_only(Tensor, move, expected.upstream)
        # Rounding an operand also undoes its move, so only every other pair of samples does it.
        narrows = dtype.itemsize == 2 and number // 2 % 2
        products = rounding.products_in(dtype, map(rounding.dither, itertools.count(1000 * number)))
        softmaxes = rounding.ThroughLogSumExp() if number // 2 % 3 == 2 else nullcontext()
        try:
            with rounding.saving_in(dtype, number), products if narrows else softmaxes:
                results, _ = _run_reference(references, expected.op, call, lambda _: upstream)
        except Exception:  # a moved value left its domain, or torch.func allows it no hooks
            return expected.yardstick
        alike = all(results[name].shape == x.shape for name, x in exact.tensors.items())
        return results if alike else expected.yardstick

    def _with_samples(
        self, op: Op, elements: int, measure: Callable[[int], list[Measure]]
    ) -> list[Measure]:
        """Measure a call with no samples, and with more and more for as long as it fails.

        In 16 bits, a built-in op's yardstick already rounds far more than any order of sums does.
        """
        measures, is_covered = measure(0), op.name in BUILT_IN_OPS and self.ops.dtype.itemsize == 2
        if (op.floors or is_covered) and not self._computes_in(op):
            return measures
        for count in SAMPLES if elements <= MOST_SAMPLED else SAMPLES[:1]:
            failing = [one for one in measures if not one.holds]
            hopeless = count > SAMPLES[0] and any(x.ratio > HOPELESS and x.bound for x in failing)
            if not failing or hopeless or any(not math.isfinite(x.error) for x in failing):
                break
            measures = measure(count)
        return measures

    def compare(self, expected: Expectation, got: Results) -> list[Measure]:
        """Measure a whole call's outputs, and those of its gradients that are in `got`."""
        require_alike(
            {name: y for name, y in got.items() if not is_gradient(name)}, expected.outputs
        )
        got = {name: got[name].detach() for name in expected.exact.tensors if name in got}

        def measure(count: int) -> list[Measure]:
            sampled = self._sampled(expected, count)
            measures = self._compare(expected.op, expected.call, got, [sampled])
            return [*measures, *(_totals(sampled, got) if expected.ties else ())]

        return self._with_samples(expected.op, sum(x.numel() for x in got.values()), measure)

    def _compare(
        self,
        op: Op,
        call: Call,
        got: Mapping[str, Tensor],
        pieces: Iterable[Expectation],
        summed: Collection[str] = (),  # the results in which the pieces overlap
        *,
        every_piece: bool = True,
    ) -> list[Measure]:
        """A measure for each result, and then the worst of each of the op's limits."""
        tallies = {name: _Tally(op, name, x, sums=name in summed) for name, x in got.items()}
        limits: dict[str, Measure] = {}
        for expected in pieces:
            complete = {}  # the results to which no other piece adds
            for name, tally in tallies.items():
                region = _region(expected.piece, name, tally.got)
                tally.add(region, expected)
                if not tally.sums:
                    complete[name] = tally.got[region].double()
            for measure in op.limits(expected.exact, complete):
                if expected.exact.computes_in and measure.what.endswith("analytic"):
                    continue  # those bounds know only the working dtype
                earlier = limits.get(measure.what, measure)
                limits[measure.what] = max(earlier, measure, key=lambda one: one.ratio)
            del expected, complete  # before the next piece is made
        for tally in tallies.values():
            tally.compare_sums(self.elements)
            if every_piece and tally.compared != tally.got.numel():
                shape = tuple(tally.got.shape)
                raise Mismatch(f"{tally.name} is {shape}, which its pieces don't tile")
        summing = None if op.floors else summing_error(call)
        measures = [tally.measure(self.ops.dtype, summing) for tally in tallies.values()]
        return [*measures, *limits.values()]

    def __call__(self, record: RecordedCall, *, may_overflow: bool = False) -> list[Departure]:
        """A measure for each output, and then for each gradient if backward reached the call.

        A call doesn't fail on account of NaN or +inf in its inputs. With `may_overflow`, its
        gradients may also be infinite or NaN, since fp16's loss scaling expects that to happen.
        """
        measures = self.measures(record)
        if not all(measure.holds for measure in measures):
            # The allowance for cancellation takes a second reference, and is seldom needed.
            if not record.op.floors or self._computes_in(record.op):
                elements = sum(x.numel() for x in record.results().values())
                measures = self._with_samples(
                    record.op, elements, lambda n: self.measures(record, cancelling=True, count=n)
                )
            # An additive mask has -inf on purpose.
            if not all((x < math.inf).all() for x in record.call.tensors() if is_wide_float(x)):
                measures = [measure for measure in measures if measure.holds]
            overflowed = may_overflow and not _finite(record.gradients.values())
            if overflowed or not _finite(record.upstream.values()):
                measures = [measure for measure in measures if not is_gradient(measure.what)]
        return [
            Departure.of(measure, record.op.name, direction, record.module)
            for direction in ("forward", "backward")
            for measure in measures
            if is_gradient(measure.what) == (direction == "backward")
        ]

    def measures(
        self, record: RecordedCall, *, cancelling: bool = False, count: int = 0
    ) -> list[Measure]:
        """Every measure of a recorded call, with `count` samples and no excuse for its inputs."""
        if record.error:
            return [Measure(record.error, math.inf, 0)]
        op, call, got, chosen = record.op, record.call, record.results(), self.ops.implementations
        callees = op.parts if chosen[op.name].declares("ops") else ()
        if any(chosen[name].own_masks for name in (op.name, *callees)):
            mask = drawn_mask(op, record.function, record.as_called(), record.generators)
            call = under_mask(call, mask)
        pieces = partial(op.pieces, call.named(op.reference), self.elements)
        first = list(itertools.islice(pieces(), TURNS))  # enough to see which overlap
        summed = {name for name, x in got.items() if _overlap(first, name, x)}
        skips = self.turn is not None and len(first) == TURNS and not summed
        start, stride = ((self.turn or 0) % TURNS, TURNS) if skips else (0, 1)
        expectations = (
            self._sampled(self._expect_piece(record, call, piece, cancelling), count)
            for piece in itertools.islice(pieces(), start, None, stride)
        )
        try:
            return self._compare(op, call, got, expectations, summed, every_piece=not skips)
        except Mismatch as mismatch:
            return [Measure(str(mismatch), math.inf, 0)]

    def _expect_piece(
        self, record: RecordedCall, call: Call, piece: Piece, cancelling: bool
    ) -> Expectation:
        def cut(name: str, x: Any) -> Any:
            return x[_region(piece, name, x)] if isinstance(x, Tensor) else x

        def upstream(outputs: Results) -> Upstream:
            require_alike({name: cut(name, y) for name, y in record.outputs.items()}, outputs)
            given = {name: cut(name, gradient) for name, gradient in record.upstream.items()}
            return [given.get(name) for name in outputs]

        op, learns = record.op, record.requiring_grad if record.upstream else ()
        call = map_named(op, call, lambda name, x: x[piece.regions.get(name, ())])
        if piece.changes:
            bound = inspect.signature(op.reference).bind_partial(*call.args, **call.kwargs)
            bound.arguments.update(piece.changes)
            call = Call(*bound.args, **bound.kwargs)
        call = map_named(op, call, lambda name, x: x.detach().requires_grad_(name in learns))
        expected = self.expect(op, call, upstream, cancelling=cancelling)
        expected.piece = piece
        return expected


class _Tally:
    """Compares one result with what the pieces should give, and keeps only the largest values."""

    def __init__(self, op: Op, name: str, got: Tensor, *, sums: bool) -> None:
        self.name, self.got = name, got
        self.sums = sums  # whether the pieces overlap in this result
        self.compared = 0  # elements
        self._totals: list[Tensor] = []  # with `sums`: the truth, the yardstick and any floor
        self._error = self._size = self._yardstick_error = self._floor = self._slack = 0.0
        self._epsilon = 0.0
        # Only a new op has outputs that are infinite on purpose, or coarser than its arguments.
        self._of_new_op = op.name not in BUILT_IN_OPS
        self._index: tuple[int, ...] = ()  # of the largest error

    def add(self, region: Region, expected: Expectation) -> None:
        name = self.name
        parts = [expected.exact.tensors[name], expected.yardstick[name]]
        parts += [expected.floors[name]] if name in expected.floors else []
        self._slack, self._epsilon = expected.slack.get(name, 0.0), expected.exact.epsilon
        drawn = [sample[name] for sample in expected.samples]
        if drawn and is_wide_float(self.got):
            floor = torch.as_tensor(expected.floors.get(name, 0.0), device=self.got.device).abs()
            parts[2:] = [(SAMPLE_FACTOR * rounding.spread(parts[0], drawn)).maximum(floor)]
        elif drawn and not self.sums:
            got = self.got[region]
            right = rounding.sound_choices(got, parts[0], [parts[1], *drawn], expected.ranked)
            parts[0] = got.double().where(right, parts[0].double())
        if not self.sums:
            self._note(region, *parts)
            return
        for index, part in enumerate(parts):
            if index == len(self._totals):
                dtype = torch.float32 if index else torch.float64
                self._totals.append(torch.zeros_like(self.got, dtype=dtype))
            self._totals[index][region].add_(part)

    def compare_sums(self, elements: int) -> None:
        for region in tiles(self.got.shape, elements) if self.sums else ():
            self._note(region, *(total[region] for total in self._totals))
        self._totals.clear()

    def _note(
        self, region: Region, want: Tensor, yardstick: Tensor, floor: Tensor | float = 0.0
    ) -> None:
        got, want = self.got[region], want.double()
        self.compared += got.numel()
        if not got.numel():
            return
        errors = (got.double() - want).abs_()
        if got.is_floating_point():  # past the dtype's range, any answer will do
            errors.masked_fill_(~(want.abs() <= torch.finfo(got.dtype).max), 0)
            if self._of_new_op and not is_gradient(self.name):  # a mask's -inf must be met
                errors.masked_fill_(want.isinf() & (got.double() != want), math.inf)
        error = errors.max().item()
        if error > self._error or (math.isnan(error) and not math.isnan(self._error)):
            worst = errors.nan_to_num_(math.inf, math.inf).argmax()
            index = np.unravel_index(int(worst), errors.shape)
            starts = (cut.start or 0 for cut in region)
            pairs = itertools.zip_longest(index, starts, fillvalue=0)
            self._error, self._index = error, tuple(int(i + start) for i, start in pairs)
        del errors  # an op with one piece has tensors as large as its weight
        self._size = max(self._size, largest_finite(want))
        gap = largest_finite(yardstick.double() - want)
        self._yardstick_error = max(self._yardstick_error, gap)
        self._floor = max(self._floor, largest_finite(torch.as_tensor(floor, dtype=torch.float64)))

    def measure(self, dtype: torch.dtype, summing: float | None) -> Measure:
        """`summing` is None if the op's own floors cover that and the rounding of the result."""
        bound = 0.0
        if is_wide_float(self.got):
            factor = GRADIENT_FACTOR if is_gradient(self.name) else OUTPUT_FACTOR
            dtypes = (dtype, self.got.dtype) if self._of_new_op else (dtype,)
            storing = max(self._epsilon, *(torch.finfo(x).eps for x in dtypes))
            floor = (0.0 if summing is None else storing + summing) * self._size + self._floor
            underflow = max(map(_underflow, dtypes))
            bound = factor * self._yardstick_error + floor + underflow + self._slack
        if self._error <= bound:
            return Measure(self.name, self._error, bound)
        shape = tuple(self.got.shape)
        return Measure(self.name, self._error, bound, shape=shape, index=self._index)


def _totals(expected: Expectation, got: Mapping[str, Tensor]) -> Iterable[Measure]:
    """Compare the sum of each result that jumps when a tie is broken another way.

    Any such jump is within the result's own bound. But it only moves a value to another place, so
    the sum shows a kernel that counts every tied value, or none.
    """
    epsilon = expected.exact.epsilon
    for name, x in got.items():
        want = expected.exact.tensors[name].double()
        size, jump = largest_finite(want), torch.as_tensor(expected.floors.get(name, 0.0))
        jumps = x.dtype == torch.bool or largest_finite(jump) > epsilon**0.25 * size > 0
        if jumps and want.isfinite().all():
            sums = [one[name].double().sum() for one in (expected.yardstick, *expected.samples)]
            bound = GRADIENT_FACTOR * rounding.spread(want.sum(), sums).item()
            if x.is_floating_point():
                each = (epsilon + summing_error(expected.call)) * size
                bound += x.numel() * (each + expected.slack.get(name, 0.0))
            yield Measure(f"{name}, summed", (x.double().sum() - want.sum()).abs().item(), bound)


def _run_reference(
    references: Ops, op: Op, call: Call, upstream: MakeUpstream
) -> tuple[Results, Upstream]:
    """The results, with no history, and the upstream gradients that gave them."""
    outputs = forward(getattr(references, op.name), call)
    given = upstream(outputs)
    # Passing the gradients to backward would import SymPy, which would cost a run seconds.
    if products := [(y * g).sum() for y, g in differentiable(outputs, given)]:
        torch.autograd.backward(products)
    return tree_map_only(Tensor, Tensor.detach, outputs | gradients(op, call)), given


def _half_rounding(epsilon: float) -> Nudge:
    """Moves each value by half a rounding, up or down. Pieces of one shape get the same moves."""
    generator = torch.Generator().manual_seed(0)

    def nudge(x: Tensor) -> Tensor:
        signs = torch.randint(2, x.shape, generator=generator, dtype=torch.int8).to(x.device)
        return x.mul_(signs.double().sub_(0.5).mul_(epsilon).add_(1))

    return nudge


def require_room(call: Call, device: torch.device) -> None:
    """Refuse a call that is too large to judge as one piece."""
    needed = BYTES_PER_ELEMENT * sum(x.numel() for x in call.tensors())
    if needed > (available := capacity(device)):
        raise UsageError(
            f"The call is too large to gate here: its copies need {needed / 2**30:,.0f} GiB "
            f"of memory, and there are {available / 2**30:,.0f}.\nGive it smaller sizes."
        )


def summing_error(call: Call) -> float:
    """The relative error from summing in fp32 in any order."""
    shapes = [x.shape for x in call.tensors() if x.ndim]
    terms = max((max(shape[-1], shape[:-1].numel()) for shape in shapes), default=1)
    return float((4 + terms**0.5) * FP32_EPSILON)


def _underflow(dtype: torch.dtype) -> float:
    """The absolute error from values that are too small for `dtype`, or subnormal in fp32."""
    return max(torch.finfo(dtype).tiny * torch.finfo(dtype).eps, torch.finfo(torch.float32).tiny)


def _region(piece: Piece, name: str, x: Tensor) -> Region:
    """The part of the result `x` that a piece gives."""
    if is_gradient(name):
        return piece.regions.get(name.removeprefix("grad "), ())
    return piece.outputs[: x.ndim]


def _overlap(pieces: list[Piece], name: str, x: Tensor) -> bool:
    if len(pieces) < 2:
        return False
    cuts = zip(_region(pieces[0], name, x), _region(pieces[1], name, x), x.shape, strict=False)
    spans = ((a.indices(size), b.indices(size)) for a, b, size in cuts)
    return all(max(a[0], b[0]) < min(a[1], b[1]) for a, b in spans)


def _finite(tensors: Iterable[Tensor]) -> bool:
    return all(x.isfinite().all() for x in tensors if is_wide_float(x))
